-- Host leases: which session owns which host, and how the sessions share the hosts.
--
--   sessions          sessions, by expiry time
--   held:SESSION      the hosts that it owns
--   leaving:SESSION   those of its hosts that it is asked to release
--   hungry            under-allocated sessions, which got fewer hosts than they requested, by the
--                     number of hosts that they own

-- How long a host stays reserved for the session that requested it by name.
local CLAIM_SECONDS = 3
-- An under-allocated session that has not synced for this long loses its share of the hosts.
local STALLED_SECONDS = 1.5
-- No host's delay is assumed to outlast a restart by more than this.
local MAX_DELAY_SECONDS = 3600

local function get_session_expiry(session)
  return tonumber(call('ZSCORE', prefix .. 'sessions', session)) or 0
end

local function renew_session(session)
  call('ZADD', prefix .. 'sessions', now + crawl.session_seconds, session)
end

local function owns_host(session, name)
  local host = read_host(name)
  return host and host.owner == session
end

-- Frees a host and moves its running rows to the waiting queue. Returns the number of those rows.
local function release_host(host, epoch)
  local keys = call('SMEMBERS', prefix .. 'running:' .. host.name)
  for _, key in ipairs(keys) do enqueue_row(dequeue_row(read_row(key)), WAITING) end
  call('SREM', prefix .. 'held:' .. host.owner, host.name)
  call('SREM', prefix .. 'leaving:' .. host.owner, host.name)
  host.owner = false
  host.epoch = epoch
  return #keys
end

-- Releases the hosts of expired sessions, until about BATCH_SIZE hosts and rows have been handled.
local function reap_expired_sessions()
  local remaining_count = BATCH_SIZE
  for _, session in ipairs(call('ZRANGEBYSCORE', prefix .. 'sessions', 0, now, 'LIMIT', 0, 100)) do
    for _, name in ipairs(call('SRANDMEMBER', prefix .. 'held:' .. session, remaining_count)) do
      remaining_count = remaining_count - 1 - release_host(get_host_for_update(name), -1)
      if remaining_count <= 0 then return end
    end
    call('ZREM', prefix .. 'sessions', session)
    call('ZREM', prefix .. 'hungry', session)
    call('EXPIRE', prefix .. 'last:' .. session, 86400)
  end
end

-- Moves up to limit waiting rows of a host to the running queue, and adds them to the response.
-- Once the response is large, each further host gets only one.
local function lease_entries(name, limit, response)
  limit = math.min(limit, math.max(1, 4 * BATCH_SIZE - #response.entries))
  local members = limit > 0 and call('ZRANGE', prefix .. 'waiting:' .. name, 0, limit - 1) or {}
  for _, member in ipairs(members) do
    local row = dequeue_row(read_member_row(member))
    enqueue_row(row, RUNNING)
    table.insert(response.entries, encode_entry(row))
  end
end

local function lease_host(session, name, lease_request, response)
  local host = get_host_for_update(name)
  local is_taken_over = host.epoch < 0
    or (host.epoch < crawl.era and now < crawl.calm_at + MAX_DELAY_SECONDS)
  host.owner = session
  host.claimant = false
  host.claim_expiry = 0
  call('SADD', prefix .. 'held:' .. session, name)
  local robots = call('HGET', prefix .. 'robots', name) or ''
  local wait_seconds = math.max(0, host.due - now)
  table.insert(response.hosts, {name, host.state, robots, wait_seconds, is_taken_over})
  lease_entries(name, lease_request.entries_per_host, response)
end

-- Leases a host that was requested by name. If another session owns it, that one is asked to
-- release it, and the host is reserved for this session.
local function lease_named_host(session, name, lease_request, response)
  local host = get_host_for_update(name)
  if host.owner == session or (host.claim_expiry > now and host.claimant ~= session) then return end
  if not host.owner then return lease_host(session, name, lease_request, response) end
  host.claimant = session
  host.claim_expiry = now + CLAIM_SECONDS
  call('SADD', prefix .. 'leaving:' .. host.owner, name)
end

local function list_due_hosts(horizon_seconds, limit)
  return call('ZRANGEBYSCORE', prefix .. 'due', '-inf', now + horizon_seconds, 'LIMIT', 0, limit)
end

-- Returns up to limit free hosts: first those in `best`, then those that are due earliest.
local function list_next_hosts(horizon_seconds, limit)
  local names = call('ZRANGEBYSCORE', prefix .. 'best', '-inf', '+inf', 'LIMIT', 0, limit)
  for _, name in ipairs(list_due_hosts(horizon_seconds, limit - #names)) do
    names[#names + 1] = name
  end
  return names
end

-- Returns the lowest host count of the other under-allocated sessions, or nil if there is none.
local function find_lowest_allocation(session)
  local allocations = call('ZRANGE', prefix .. 'hungry', 0, 3, 'WITHSCORES')
  for index = 1, #allocations, 2 do
    local other_session = allocations[index]
    if get_session_expiry(other_session) < now + crawl.session_seconds - STALLED_SECONDS then
      call('ZREM', prefix .. 'hungry', other_session)
    elseif other_session ~= session then
      return tonumber(allocations[index + 1])
    end
  end
end

-- Asks a session to release host_count of its hosts, including those already asked for.
local function request_release(session, host_count)
  local release_key = prefix .. 'leaving:' .. session
  local missing_count = host_count - call('SCARD', release_key)
  if missing_count <= 0 then return end
  for _, name in ipairs(call('SRANDMEMBER', prefix .. 'held:' .. session, missing_count)) do
    call('SADD', release_key, name)
  end
end

-- Leases free hosts up to the session's fair share: half of the sum of its own hosts, the free
-- hosts and those of the under-allocated session that has fewest.
local function lease_fair_share(session, lease_request, response)
  local max_hosts = lease_request.max_hosts
  local owned_count = call('SCARD', prefix .. 'held:' .. session)
  local other_count = find_lowest_allocation(session)
  local free_count = call('ZCARD', prefix .. 'best')
    + call('ZCOUNT', prefix .. 'due', '-inf', now + lease_request.horizon_seconds)
  local share = other_count and math.ceil((owned_count + other_count + free_count) / 2) or math.huge
  local lease_count = math.max(0, math.min(max_hosts, free_count, share - owned_count))
  if lease_count > 0 then
    for _, name in ipairs(list_next_hosts(lease_request.horizon_seconds, lease_count)) do
      lease_host(session, name, lease_request, response)
    end
  end
  if owned_count > share * 1.1 then request_release(session, owned_count - share) end
  response.is_contended = free_count > max_hosts and lease_count == max_hosts
  update_index('hungry', session, lease_count < max_hosts and owned_count + lease_count)
end

-- Returns the fields of the LeaseResponse to a LeaseRequest.
local function grant_leases(session, lease_request)
  local response = {hosts = {}, entries = {}, is_contended = false}
  if now >= crawl.calm_at then
    for _, name in ipairs(lease_request.host_names) do
      lease_named_host(session, name, lease_request, response)
    end
    save_hosts()
    if lease_request.by_rank then
      for _, name in ipairs(list_due_hosts(lease_request.horizon_seconds, BATCH_SIZE)) do
        get_host_for_update(name).is_ranked = true
      end
      save_hosts()
    end
    lease_fair_share(session, lease_request, response)
  end
  for name, limit in pairs(lease_request.refills) do
    if owns_host(session, name) then lease_entries(name, limit, response) end
  end
  response.hosts_to_release = call('SMEMBERS', prefix .. 'leaving:' .. session)
  response.unfinished_count = get_counter('waiting') + get_counter('running')
  response.seed_batch_count = tonumber(call('HGET', prefix .. 'tallies', 'seedings') or 0)
  return response
end
