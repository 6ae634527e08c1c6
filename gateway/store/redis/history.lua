-- Records and their rollups. KEYS[1] is what all their keys begin with.
local function key(name) return KEYS[1] .. name end

local records = key('records') -- hash: id to JSON
local loose = key('loose') -- list: ids that are in no rollup yet, oldest first
local listings = key('listings') -- sorted set: the other records, by team, rarity and time
local by_time = key('by-time') -- sorted set: the same listings, scored by arrival
local rollups = key('rollups') -- hash: span, start and group to a 12-digit version and a body
local periods = key('periods') -- sorted set: the rollups' names
local version = key('version') -- counts the times that records have left `loose`
local readers = key('readers') -- sorted set: open snapshots, scored by their expiry

local SNAPSHOT_S = 300
local BATCH = 500
local MOST_LOOSE = 1000000
local now = tonumber(redis.call('TIME')[1])
local operations = {}

-- ids and bodies, in turn
function operations.add()
  if redis.call('LLEN', loose) >= MOST_LOOSE then
    return redis.error_reply('ERR too many records are waiting to be summarised')
  end
  for i = 2, #ARGV, 2 do
    if redis.call('HSETNX', records, ARGV[i], ARGV[i + 1]) == 1 then
      redis.call('RPUSH', loose, ARGV[i])
    end
  end
end

-- the fewest loose records that are worth it. One worker at a time is told yes.
function operations.claim()
  if redis.call('LLEN', loose) < tonumber(ARGV[2]) then return 0 end
  return redis.call('SET', key('rolling-up'), 1, 'NX', 'EX', 20) and 1 or 0
end

-- the place of the last id wanted, and a reader's name or nothing
function operations.look()
  -- A full server lets a script go on once it has made a write that needs no memory.
  redis.call('ZREMRANGEBYSCORE', readers, 0, now)
  if ARGV[3] then redis.call('ZADD', readers, now + SNAPSHOT_S, ARGV[3]) end
  return {tonumber(redis.call('GET', version) or 0), redis.call('LRANGE', loose, 0, ARGV[2])}
end

-- the version that was read, how many records were rolled up, then names and bodies in turn.
-- While a snapshot is open, what is replaced is kept for it under the new version.
function operations.commit()
  if tonumber(redis.call('GET', version) or 0) ~= tonumber(ARGV[2]) then return 0 end
  redis.call('ZREMRANGEBYSCORE', readers, 0, now)
  local is_read = redis.call('EXISTS', readers) == 1
  local stamp = string.format('%012d', redis.call('INCR', version))
  local replaced = key('replaced:' .. stamp)
  for i = 4, #ARGV, 2 do
    if is_read then
      redis.call('HSET', replaced, ARGV[i], redis.call('HGET', rollups, ARGV[i]) or '')
    end
    redis.call('HSET', rollups, ARGV[i], stamp .. ARGV[i + 1])
    redis.call('ZADD', periods, 0, ARGV[i])
  end
  redis.call('EXPIRE', replaced, SNAPSHOT_S)
  redis.call('LTRIM', loose, ARGV[3], -1)
  redis.call('EXPIRE', key('rolling-up'), 20)
  return 1
end

-- the time before which records go, the most to keep, where an id starts in a listing, then
-- ranges of rollups' names. Returns 1 if more is left to delete.
function operations.prune()
  local before, more = tonumber(ARGV[2]), 0
  local excess = redis.call('HLEN', records) - tonumber(ARGV[3])
  local count = math.min(BATCH, math.max(excess, redis.call('ZCOUNT', by_time, '-inf', ARGV[2])))
  local oldest = count > 0 and redis.call('ZPOPMIN', by_time, count) or {}
  for i = 1, #oldest, 2 do
    redis.call('ZREM', listings, oldest[i])
    redis.call('HDEL', records, oldest[i]:sub(ARGV[4] + 1))
  end
  if #oldest > 0 then redis.call('SET', key('pruned-until'), oldest[#oldest]) end
  if #oldest == 2 * BATCH then return 1 end

  -- A loose record goes only with age, since no rollup counts it yet.
  for done = 1, BATCH do
    local id = redis.call('LINDEX', loose, 0)
    if not id then break end
    local at = (redis.call('HGET', records, id) or ''):match('"at":([%d.]+)')
    if at and tonumber(at) >= before then break end
    redis.call('LPOP', loose)
    redis.call('INCR', version)
    redis.call('HDEL', records, id)
    if done == BATCH then more = 1 end
  end

  for i = 5, #ARGV, 2 do
    local names = redis.call('ZRANGEBYLEX', periods, ARGV[i], ARGV[i + 1], 'LIMIT', 0, BATCH)
    if #names > 0 then
      redis.call('HDEL', rollups, unpack(names))
      redis.call('ZREM', periods, unpack(names))
    end
    if #names == BATCH then more = 1 end
  end
  return more
end

return operations[ARGV[1]]()
