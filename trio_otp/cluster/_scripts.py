"""The Lua scripts that run in the broker. The cluster's guarantees rest on each being atomic.

The keys under the cluster's prefix are:

- `inbox:<incarnation>`, a stream. It is also the lease: it expires, and is never created again;
- `leases`, the incarnations sorted by expiry time;
- `nodes`, each incarnation's name;
- `capacity`, the bytes that each inbox still accepts;
- `names`, each global name's owner, and an empty field that keeps the key in existence;
- `cluster`: the wire version, the broker's identity, the epoch and the last fencing token.

Joins, departures and changes of names are appended to every inbox, so each node reads them in
order with its frames. All the keys expire with the last lease.

The five shared keys exist together or not at all. If one has been evicted, no lease is renewed and
no name is granted, and the next `JOIN` starts a new epoch, as it does after a flush.

`ARGV[1]` is always the caller's incarnation. Only `SEND` is refused when the broker is out of
memory: the other scripts write little, and are the ones that free memory.
"""

from typing import Final

# The results of `SEND`, for each frame.
INBOX_FULL: Final = 0
WRITTEN: Final = 1
INBOX_CLOSED: Final = 2

_KEYS: Final = """
local call = redis.call
local prefix, caller = string.sub(KEYS[1], 1, -8), ARGV[1]
local cluster, leases, nodes = KEYS[1], prefix .. 'leases', prefix .. 'nodes'
local capacity, names = prefix .. 'capacity', prefix .. 'names'
local CLOSED_CAPACITY = -2 ^ 50
local function inbox(incarnation) return prefix .. 'inbox:' .. incarnation end
"""

_MEMBERSHIP: Final = f"""#!lua flags=allow-oom
{_KEYS}
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function format_integer(number) return string.format('%.0f', number) end
local function starts_with(text, start) return string.sub(text, 1, #start) == start end

local shared_key_count = call('EXISTS', cluster, leases, nodes, capacity, names)
local is_intact = shared_key_count == 5

local function notify(member, ...) call('XADD', inbox(member), 'NOMKSTREAM', '*', ...) end

local function notify_all(...)
  for _, member in ipairs(call('HKEYS', nodes)) do notify(member, ...) end
end

local function remove_member(member, cause)
  call('ZREM', leases, member)
  if call('HDEL', nodes, member) == 0 then return end
  call('DEL', inbox(member))
  call('HDEL', capacity, member)
  local owners = call('HGETALL', names)
  for i = 1, #owners, 2 do
    if starts_with(owners[i + 1], member) then call('HDEL', names, owners[i]) end
  end
  notify_all('down', member, 'cause', cause)
end

local function remove_expired_members()
  for _, member in ipairs(call('ZRANGEBYSCORE', leases, '-inf', '(' .. format_integer(now))) do
    remove_member(member, 'its lease expired')
  end
end

local function has_lease()
  if not is_intact then return false end
  remove_expired_members()
  return call('EXISTS', inbox(caller)) == 1 and call('HEXISTS', nodes, caller) == 1
end

local function expire_with_last_lease()
  local last = call('ZRANGE', leases, -1, -1, 'WITHSCORES')[2]
  for _, key in ipairs({{cluster, leases, nodes, capacity, names}}) do
    call('PEXPIREAT', key, last and format_integer(last + 1) or 0)
  end
end

local function extend_lease(lease)
  call('PEXPIREAT', inbox(caller), format_integer(now + lease))
  call('ZADD', leases, format_integer(now + lease), caller)
  expire_with_last_lease()
end
"""

# Arguments: the node's name, the lease, the wire version, the broker's identity, the grace period
# for a new cluster, the epoch that this node was last in, and the inbox's capacity.
# Times are in milliseconds.
JOIN: Final = f"""{_MEMBERSHIP}
local name, lease, version, broker_id = ARGV[2], tonumber(ARGV[3]), ARGV[4], ARGV[5]
local grace_period, last_epoch = tonumber(ARGV[6]), ARGV[7]
-- Every wire version must read `run_id` and `version` alike, to refuse the other versions.
local known_id, known_version = unpack(call('HMGET', cluster, 'run_id', 'version'))
if known_version and known_version ~= version then return {{'version', known_version}} end
if known_id ~= broker_id or not is_intact then
  -- Keys from a snapshot or a replica, or left by an eviction, may omit an owner that still acts.
  if shared_key_count > 0 then grace_period = lease end
  for _, member in ipairs(call('HKEYS', nodes)) do call('DEL', inbox(member)) end
  call('DEL', leases, nodes, capacity, names)
  call('HSET', names, '', '')
  call('HSET', cluster, 'run_id', broker_id, 'version', version,
       'epoch', format_integer(now), 'grants_resume_at', format_integer(now + grace_period))
end
local epoch, grants_resume_at = unpack(call('HMGET', cluster, 'epoch', 'grants_resume_at'))
if last_epoch ~= '' and last_epoch ~= epoch then
  grants_resume_at = format_integer(math.max(grants_resume_at, epoch + lease))
  call('HSET', cluster, 'grants_resume_at', grants_resume_at)
end
remove_expired_members()
local members = call('HGETALL', nodes)
for i = 1, #members, 2 do
  local member = members[i]
  if members[i + 1] == name then
    -- An incarnation is a random prefix and a counter. A node may replace only its earlier ones.
    if not starts_with(member, string.sub(caller, 1, 16))
        or tonumber(string.sub(member, 17), 16) > tonumber(string.sub(caller, 17), 16) then
      return {{'taken', member .. call('ZSCORE', leases, member)}}
    end
    remove_member(member, 'it lost its connection')
  end
end
members = call('HGETALL', nodes)
call('XADD', inbox(caller), 'MAXLEN', 0, '*', 'new', '')
notify_all('up', caller, 'name', name)
call('HSET', nodes, caller, name)
call('HSET', capacity, caller, ARGV[8])
extend_lease(lease)
return {{'joined', epoch, math.max(0, grants_resume_at - now), members, call('HGETALL', names)}}
"""

# Arguments: the lease, the last consumed entry, the bytes consumed since the last renewal, and the
# inbox's capacity.
RENEW: Final = f"""{_MEMBERSHIP}
if not has_lease() then return false end
if ARGV[3] ~= '' then
  call('XTRIM', inbox(caller), 'MINID', ARGV[3])
  call('XDEL', inbox(caller), ARGV[3])
  if call('HINCRBY', capacity, caller, ARGV[4]) > tonumber(ARGV[5]) then
    call('HSET', capacity, caller, ARGV[5])
  end
end
extend_lease(tonumber(ARGV[2]))
return 1
"""

# Refuses all later frames, and appends a marker after the last one. So at an orderly leave each
# frame is either read by the receiver or known by its sender to be unsent.
CLOSE_INBOX: Final = f"""{_MEMBERSHIP}
if not has_lease() then return false end
call('HSET', capacity, caller, format_integer(CLOSED_CAPACITY))
notify(caller, 'closed', '')
return 1
"""

LEAVE: Final = f"""{_MEMBERSHIP}
if has_lease() then
  remove_member(caller, 'left')
  expire_with_last_lease()
end
return 1
"""

# Arguments: a receiver and a frame, repeated. An empty frame only queries the inbox's state.
SEND: Final = f"""#!lua
{_KEYS}
if call('EXISTS', inbox(caller), capacity) < 2 then return false end
local results = {{}}
for i = 2, #ARGV, 2 do
  local receiver, frame = ARGV[i], ARGV[i + 1]
  local free_bytes = tonumber(call('HGET', capacity, receiver) or CLOSED_CAPACITY)
  local result = {WRITTEN}
  if free_bytes <= 0 then
    result = free_bytes < CLOSED_CAPACITY / 2 and {INBOX_CLOSED} or {INBOX_FULL}
  elseif #frame > 0 then
    if call('XADD', inbox(receiver), 'NOMKSTREAM', '*', 'frame', frame) then
      call('HINCRBY', capacity, receiver, -#frame)
    else
      result = {INBOX_CLOSED}
    end
  end
  results[#results + 1] = result
end
return results
"""

# Arguments: a key, a claim number and an encoded owner, repeated. Claim number 0 releases the name.
# The result of a claim arrives through the inbox.
UPDATE_NAMES: Final = f"""{_MEMBERSHIP}
if not has_lease() then return false end
local grants_resume_at, token = unpack(call('HMGET', cluster, 'grants_resume_at', 'token'))
for i = 2, #ARGV, 3 do
  local key, claim, new_owner = ARGV[i], ARGV[i + 1], caller .. ARGV[i + 2]
  local owner = call('HGET', names, key)
  if claim == '0' then
    if owner and starts_with(owner, caller) then
      call('HDEL', names, key)
      notify_all('unregistered', key)
    end
  elseif (owner and not starts_with(owner, caller)) or now < tonumber(grants_resume_at) then
    notify(caller, 'denied', claim, 'wait', format_integer(math.max(0, grants_resume_at - now)))
  else
    -- The clock keeps tokens increasing when the broker has lost the last one.
    token = format_integer(math.max((token or 0) + 1, time[1] * 1000000 + time[2]))
    call('HSET', cluster, 'token', token)
    call('HSET', names, key, new_owner)
    notify_all('registered', key, 'owner', new_owner)
    notify(caller, 'granted', claim, 'token', token)
  end
end
return 1
"""
