-- Jobs. KEYS[1] is what all their keys begin with:
--   job:ID           hash: the job's fields
--   due:TEAM         sorted set: the team's unfinished jobs, by when they are due
--   leased:TEAM      sorted set: those that are running, by when their lease ends
--   bytes            hash: what each team's jobs hold, which is the sum of their fields `size`
--   teams            set: the teams with unfinished jobs
--   webhooks, ended  sorted sets: finished jobs, by when their webhook is due and when they ended
--   adopted:ID       there for a while after a job has come from SQLite
local function key(name) return KEYS[1] .. name end
local operations = {}

local function load(id)
  local values = redis.call('HMGET', key('job:' .. id), 'team', 'lease', 'finished_at')
  local job = {id = id, key = key('job:' .. id), team = values[1], lease = values[2]}
  if not job.team then return nil end
  job.is_finished = values[3]
  job.line = job.is_finished and key('webhooks') or key('due:' .. job.team)
  job.leased = key('leased:' .. job.team)
  return job
end

local function schedule(job, due_at, lease)
  redis.call('ZADD', job.line, due_at, job.id)
  redis.call('HSET', job.key, 'due_at', due_at)
  if lease then
    redis.call('HSET', job.key, 'lease', lease)
    if not job.is_finished then redis.call('ZADD', job.leased, due_at, job.id) end
  end
end

local function unschedule(job)
  redis.call('ZREM', job.line, job.id)
  redis.call('ZREM', job.leased, job.id)
  redis.call('HDEL', job.key, 'due_at', 'lease')
end

local function resize(job, is_deleted)
  local size = 0
  for _, field in ipairs(is_deleted and {} or {'request', 'headers', 'result'}) do
    size = size + redis.call('HSTRLEN', job.key, field)
  end
  local growth = size - (redis.call('HGET', job.key, 'size') or 0)
  redis.call('HSET', job.key, 'size', size)
  if redis.call('HINCRBY', key('bytes'), job.team, growth) <= 0 then
    redis.call('HDEL', key('bytes'), job.team)
  end
end

local function delete(id)
  local job = load(id)
  if job then
    unschedule(job)
    resize(job, true)
  end
  redis.call('DEL', key('job:' .. id))
  redis.call('ZREM', key('ended'), id)
end

local function first_due(line, now)
  local found = redis.call('ZRANGEBYSCORE', line, '-inf', now, 'WITHSCORES', 'LIMIT', 0, 1)
  return found[1], tonumber(found[2])
end

local function next_in_turn(now, idle_teams_only)
  local webhook = not idle_teams_only and first_due(key('webhooks'), now)
  if webhook then return webhook, key('webhooks') end
  local best, line, fewest, earliest = nil, nil, math.huge, math.huge
  for _, team in ipairs(redis.call('SMEMBERS', key('teams'))) do
    local id, due_at = first_due(key('due:' .. team), now)
    if id then
      local running = redis.call('ZCOUNT', key('leased:' .. team), '(' .. now, '+inf')
      if running < fewest or (running == fewest and due_at < earliest) then
        best, line, fewest, earliest = id, key('due:' .. team), running, due_at
      end
    elseif redis.call('EXISTS', key('due:' .. team)) == 0 then
      redis.call('SREM', key('teams'), team)
    end
  end
  if idle_teams_only and fewest > 0 then return nil end
  return best, line
end

function operations.add(id, team, due_at, most, most_bytes, ...)
  if redis.call('ZCARD', key('due:' .. team)) >= tonumber(most) then return 'too_many' end
  if tonumber(redis.call('HGET', key('bytes'), team) or 0) > tonumber(most_bytes) then
    return 'too_large'
  end
  redis.call('HSET', key('job:' .. id), ...)
  redis.call('SADD', key('teams'), team)
  local job = load(id)
  resize(job)
  schedule(job, due_at)
  return 'added'
end

-- A job from SQLite, in whatever state it was. `due_at` and `finished_at` may be empty.
function operations.adopt(id, team, due_at, finished_at, ...)
  if redis.call('EXISTS', key('job:' .. id)) == 1 then return end
  -- It may have been adopted before, and have run and expired since.
  if due_at ~= '' and not redis.call('SET', key('adopted:' .. id), 1, 'NX', 'EX', 90 * 86400) then
    return
  end
  redis.call('HSET', key('job:' .. id), ...)
  local job = load(id)
  resize(job)
  if job.is_finished then
    redis.call('ZADD', key('ended'), finished_at, id)
  else
    redis.call('SADD', key('teams'), team)
  end
  if due_at ~= '' then schedule(job, due_at, job.lease) end
end

function operations.get(id)
  return redis.call('HGETALL', key('job:' .. id))
end

function operations.claim(lease, now, lease_ends, count, idle_teams_only)
  local claimed = {}
  -- After a silence, leases may have run out only because nobody could renew them.
  if now - (redis.call('GETSET', key('asked-at'), now) or now) > 2 then
    redis.call('SET', key('held-until'), lease_ends)
  end
  if tonumber(redis.call('GET', key('held-until')) or 0) > tonumber(now) then return claimed end
  for _ = 1, tonumber(count) do
    local id, line = next_in_turn(now, idle_teams_only == '1')
    if not id then break end
    local job = load(id)
    if job then
      schedule(job, lease_ends, lease)
      redis.call('HINCRBY', job.key, 'tries', 1)
      if not job.is_finished then redis.call('HSET', job.key, 'status', 'in_progress') end
      table.insert(claimed, redis.call('HGETALL', job.key))
    else -- it was evicted, or deleted by hand
      redis.call('ZREM', line, id)
    end
  end
  return claimed
end

function operations.renew(lease, lease_ends, ...)
  local kept = {}
  for _, id in ipairs({...}) do
    local job = load(id)
    if job and job.lease == lease then
      schedule(job, lease_ends, lease)
      table.insert(kept, id)
    end
  end
  return kept
end

function operations.put_back(id, lease, tries, due_at)
  local job = load(id)
  if not job or job.lease ~= lease then return end
  unschedule(job)
  redis.call('HSET', job.key, 'tries', tries)
  if not job.is_finished then redis.call('HSET', job.key, 'status', 'queued') end
  if due_at then schedule(job, due_at) end
end

function operations.finish(id, now, ...)
  local job = load(id)
  if not job or job.is_finished then return end
  unschedule(job)
  redis.call('HDEL', job.key, 'request', 'headers')
  redis.call('HSET', job.key, 'finished_at', now, 'tries', 0, ...)
  resize(job)
  redis.call('ZADD', key('ended'), now, id)
  schedule(load(id), now)
end

operations.delete = delete

function operations.expire(before)
  local ids = redis.call('ZRANGEBYSCORE', key('ended'), '-inf', '(' .. before, 'LIMIT', 0, 500)
  for _, id in ipairs(ids) do delete(id) end
end

return operations[ARGV[1]](unpack(ARGV, 2))
