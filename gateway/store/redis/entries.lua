-- Put an entry of a kind that has a room. KEYS[1] is what the kind's keys begin with:
--   entry:NAME   the value
--   position     the bytes put so far
--   order        sorted set: the names, by the position at which each was put
--   order:TEAM   the same, of one team
--   sizes        hash: a name to its size and team
--   teams, held  sorted set: the bytes that each team holds; and their sum
local function key(name) return KEYS[1] .. name end
local name, value, ttl_ms, size, room, team, only_if_new = unpack(ARGV)
if only_if_new and redis.call('EXISTS', key('entry:' .. name)) == 1 then return end

local function forget(old)
  local bytes, owner = (redis.call('HGET', key('sizes'), old) or ''):match('^(%d+) (.*)$')
  if not bytes then return end
  redis.call('DEL', key('entry:' .. old))
  redis.call('HDEL', key('sizes'), old)
  redis.call('ZREM', key('order'), old)
  redis.call('ZREM', key('order:' .. owner), old)
  redis.call('ZINCRBY', key('teams'), -bytes, owner)
  redis.call('DECRBY', key('held'), bytes)
end

local position = redis.call('INCRBY', key('position'), size) -- a full server refuses it here
forget(name)
redis.call('SET', key('entry:' .. name), value, 'PX', ttl_ms)
redis.call('ZADD', key('order'), position, name)
redis.call('ZADD', key('order:' .. team), position, name)
redis.call('HSET', key('sizes'), name, size .. ' ' .. team)
redis.call('ZINCRBY', key('teams'), size, team)
redis.call('INCRBY', key('held'), size)

-- The team that holds most gives up its oldest. What was over the room before, as when the room has
-- been made smaller, goes a little with each put, since every request waits for this script.
local held_before, spare_turns = tonumber(redis.call('GET', key('held'))) - size, 100
while tonumber(redis.call('GET', key('held'))) > tonumber(room) and spare_turns > 0 do
  if tonumber(redis.call('GET', key('held'))) <= held_before then spare_turns = spare_turns - 1 end
  local largest = redis.call('ZREVRANGE', key('teams'), 0, 0)[1]
  local oldest = largest and redis.call('ZPOPMIN', key('order:' .. largest))[1]
  if not oldest then -- some of these keys were evicted, or deleted by hand
    redis.call('DECRBY', key('held'), largest and redis.call('ZSCORE', key('teams'), largest) or size)
    if largest then redis.call('ZREM', key('teams'), largest) end
    break
  end
  forget(oldest)
end
