-- Host records. A run of the script reads each host once, and save_hosts writes and indexes those
-- that it changed.
--
--   hosts     name -> record
--   robots    name -> robots.txt rules
--   due       free hosts with waiting URLs, by due time
--   best      in a best-first crawl, the free hosts that have become due, by their lowest rank
--   busiest   hosts by their number of waiting URLs
--   failing   hosts by their number of errors

local host_cache = {}
local changed_hosts = {}
local new_host_count = 0

local function read_host(name)
  if not host_cache[name] then
    local packed = call('HGET', prefix .. 'hosts', name)
    if not packed then return nil end
    local due, waiting_count, error_count, epoch, state, owner, is_ranked, claimant, claim_expiry =
      cmsgpack.unpack(packed)
    host_cache[name] = {
      name = name, due = due, waiting_count = waiting_count, error_count = error_count,
      state = state, owner = owner,
      -- The epoch in which the host was last released, or -1 if its owner's session expired.
      epoch = epoch,
      -- Whether the host is indexed in `best` rather than in `due`.
      is_ranked = is_ranked,
      -- The session that requested the host by name, and until when it is reserved for that one.
      claimant = claimant, claim_expiry = claim_expiry,
    }
  end
  return host_cache[name]
end

-- Returns a host's record, which is created if necessary, and marks it as changed.
local function get_host_for_update(name)
  local host = read_host(name)
  if not host then
    -- Hosts that are added together are due in their order of arrival.
    new_host_count = new_host_count + 1
    local due = now - math.max(0, 0.005 - new_host_count * 1e-6)
    host = {
      name = name, due = due, waiting_count = 0, error_count = 0, epoch = 0, state = '',
      claim_expiry = 0,
    }
    host_cache[name] = host
    increment_counter('hosts', 1)
  end
  changed_hosts[name] = host
  return host
end

-- Sets the score of a member of a sorted set, or removes the member if score is false.
local function update_index(set, member, score)
  if score then
    call('ZADD', prefix .. set, score, member)
  else
    call('ZREM', prefix .. set, member)
  end
end

local function list_top_members(set, limit)
  return call('ZREVRANGEBYSCORE', prefix .. set, '+inf', '-inf', 'LIMIT', 0, limit)
end

local function get_lowest_rank(name)
  return call('ZRANGE', prefix .. 'waiting:' .. name, 0, 0, 'WITHSCORES')[2]
end

local function save_hosts()
  for name, host in pairs(changed_hosts) do
    local is_ready = host.waiting_count > 0 and not host.owner
    if host.is_ranked then
      host.is_ranked = is_ready
      update_index('best', name, is_ready and get_lowest_rank(name))
    end
    local due = math.max(host.due, host.claim_expiry)
    update_index('due', name, is_ready and not host.is_ranked and due)
    update_index('busiest', name, (host.waiting_count > 0 or host.owner) and host.waiting_count)
    if host.is_error_count_changed then
      update_index('failing', name, host.error_count > 0 and host.error_count)
    end
    call('HSET', prefix .. 'hosts', name, cmsgpack.pack(
      host.due, host.waiting_count, host.error_count, host.epoch, host.state,
      host.owner or false, host.is_ranked or false, host.claimant or false, host.claim_expiry))
  end
  changed_hosts = {}
end

-- Returns the fields of a HostSummary.
local function encode_host_summary(host)
  local wait_seconds = math.max(0, host.due - now)
  local is_leased = host.owner and true or false
  return {host.name, host.waiting_count, host.error_count, wait_seconds, is_leased, host.state}
end

function read_operations.find_host()
  local host = read_host(request.name)
  return {host and encode_host_summary(host)}
end

function read_operations.get_robots_rules()
  return call('HGET', prefix .. 'robots', request.name) or ''
end

function read_operations.list_top_hosts()
  local summaries = {}
  for _, set in ipairs({'busiest', 'failing'}) do
    for _, name in ipairs(list_top_members(set, request.limit)) do
      summaries[#summaries + 1] = encode_host_summary(read_host(name))
    end
  end
  return summaries
end

function write_operations.shorten_host_wait()
  if read_host(request.name) then
    local host = get_host_for_update(request.name)
    host.due = math.min(host.due, now + request.wait_seconds)
  end
end
