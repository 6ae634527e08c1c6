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
local moves = key('moves') -- hash: how far each move from SQLite has got

local SNAPSHOT_S = 300
local BATCH = 500
local MAX_RARITY = 16
local MOST_LOOSE = 1000000
local now = tonumber(redis.call('TIME')[1])
local operations = {}

local function note_pruned(at)
  if at > tonumber(redis.call('GET', key('pruned-until')) or 0) then
    redis.call('SET', key('pruned-until'), string.format('%.6f', at + 1e-6))
  end
end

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

-- Replace rollups, whose names and bodies are in turn from ARGV[first] on, unless the version is no
-- longer ARGV[2]. While a snapshot is open, what is replaced is kept for it under the new version.
local function replace_rollups(first)
  if tonumber(redis.call('GET', version) or 0) ~= tonumber(ARGV[2]) then return false end
  redis.call('ZREMRANGEBYSCORE', readers, 0, now)
  local is_read = redis.call('EXISTS', readers) == 1
  local stamp = string.format('%012d', redis.call('INCR', version))
  local replaced = key('replaced:' .. stamp)
  for i = first, #ARGV, 2 do
    if is_read then
      redis.call('HSET', replaced, ARGV[i], redis.call('HGET', rollups, ARGV[i]) or '')
    end
    redis.call('HSET', rollups, ARGV[i], stamp .. ARGV[i + 1])
    redis.call('ZADD', periods, 0, ARGV[i])
  end
  redis.call('EXPIRE', replaced, SNAPSHOT_S)
  return true
end

-- the version that was read, how many loose ids were read, how many of them are still loose, those
-- ids, and then the rollups that count the others
function operations.commit()
  local last = 4 + ARGV[4]
  if not replace_rollups(last + 1) then return 0 end
  redis.call('LTRIM', loose, ARGV[3], -1)
  for i = 5, last, BATCH do -- they are given newest first
    redis.call('LPUSH', loose, unpack(ARGV, i, math.min(last, i + BATCH - 1)))
  end
  redis.call('EXPIRE', key('rolling-up'), 20)
  return 1
end

-- the version that was read, a move's name, how far this takes it, and then rollups
function operations.move_rollups()
  if not replace_rollups(5) then return 0 end
  redis.call('HSET', moves, ARGV[3], ARGV[4])
  return 1
end

-- the arrival of the latest record that the rollups count and that is not kept
function operations.note_pruned()
  note_pruned(tonumber(ARGV[2]))
end

-- a random value. The first that was given stays for as long as Redis keeps its keys.
function operations.mark()
  if redis.call('EXISTS', key('mark')) == 0 then redis.call('SET', key('mark'), ARGV[2]) end
  return redis.call('GET', key('mark'))
end

local function delete(listing, id_starts_at)
  local at = tonumber(redis.call('ZSCORE', by_time, listing) or 0)
  redis.call('ZREM', by_time, listing)
  redis.call('ZREM', listings, listing)
  redis.call('HDEL', records, listing:sub(id_starts_at + 1))
  note_pruned(at)
end

local function count_of(team)
  return redis.call('ZLEXCOUNT', listings, '[' .. team, '(' .. team .. '~')
end

-- the most records to keep, and the length of a team's id. If there are more, returns each team's
-- id and count in turn.
function operations.count()
  local counts, after = {}, '-'
  while redis.call('ZCARD', listings) > tonumber(ARGV[2]) do
    local first = redis.call('ZRANGEBYLEX', listings, after, '+', 'LIMIT', 0, 1)[1]
    if not first then break end
    local team = first:sub(1, ARGV[3])
    table.insert(counts, team)
    table.insert(counts, count_of(team))
    after = '(' .. team .. '~'
  end
  return counts
end

-- a team's id, how many of its records to keep, and where an id starts in a listing. Returns 1 if
-- more is left to delete.
function operations.cut()
  local team, time_starts_at = ARGV[2], #ARGV[2] + 3
  local count, candidates = math.min(BATCH, count_of(team) - ARGV[3]), {}
  if count <= 0 then return 0 end
  for rarity = 0, MAX_RARITY do -- the oldest of all are among the oldest of each rarity
    local start = string.format('%s%02d', team, rarity)
    local found = redis.call(
      'ZRANGEBYLEX', listings, '[' .. start, '(' .. start .. '~', 'LIMIT', 0, count)
    for _, listing in ipairs(found) do
      table.insert(candidates, {tonumber(listing:sub(time_starts_at, ARGV[4])), listing})
    end
  end
  table.sort(candidates, function(a, b) return a[1] < b[1] end)
  for i = 1, count do delete(candidates[i][2], ARGV[4]) end
  return count == BATCH and 1 or 0
end

-- the time before which records go, where an id starts in a listing, then ranges of rollups'
-- names. Returns 1 if more is left to delete.
function operations.prune()
  local before, more = tonumber(ARGV[2]), 0
  local oldest = redis.call('ZRANGEBYSCORE', by_time, '-inf', ARGV[2], 'LIMIT', 0, BATCH)
  for _, listing in ipairs(oldest) do delete(listing, ARGV[3]) end
  if #oldest == BATCH then return 1 end

  -- A loose record goes only with age, since no rollup counts it yet.
  for done = 1, BATCH do
    local id = redis.call('LINDEX', loose, 0)
    if not id then break end
    local at = (redis.call('HGET', records, id) or ''):match('"at":([%d.]+)')
    if (tonumber(at) or 0) >= before then break end
    redis.call('LPOP', loose)
    redis.call('INCR', version)
    redis.call('HDEL', records, id)
    if done == BATCH then more = 1 end
  end

  for i = 4, #ARGV, 2 do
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
