-- A worker's session: joining the crawl, syncing changes, and leaving.
--
--   last:SESSION   the sequence number of its last sync, and the reply, in case that was lost

local function increment_counters(changes)
  for _, pair in ipairs(changes.keyed_counters or {}) do
    call('HINCRBY', prefix .. 'tallies', unpack(pair))
  end
  for name, amount in pairs(changes.counters or {}) do increment_counter(name, amount) end
end

local function apply_transition(session, hashes, key, queue, reason, retry_count, rank_penalty,
    next_visit)
  local row = read_row(key)
  if row and row.queue == RUNNING and owns_host(session, row.host) then
    dequeue_row(row)
    row.reason = reason
    row.retry_count = retry_count
    row.rank = row.rank + rank_penalty
    if next_visit then schedule_visit(row, unpack(next_visit)) end
    enqueue_row(row, queue)
    if queue == DONE then add_to_bloom(hashes) end
  end
end

local function update_host(session, name, state, robots, wait_seconds, is_released)
  if not owns_host(session, name) then return end
  local host = get_host_for_update(name)
  host.state = state
  host.due = now + wait_seconds
  if robots ~= cjson.null then call('HSET', prefix .. 'robots', name, robots) end
  if is_released then release_host(host, crawl.era) end
end

local function apply_changes(session, changes)
  for _, transition in ipairs(changes.transitions or {}) do
    apply_transition(session, unpack(transition))
  end
  flush_batches()
  allocate_bloom_chunk()
  add_unseen_rows(changes.additions or {})
  for _, addition in ipairs(changes.requeues or {}) do requeue_finished(addition) end
  for _, key in ipairs(changes.expedited_keys or {}) do expedite_visit(key) end
  for _, pair in ipairs(changes.rank_boosts or {}) do boost_rank(unpack(pair)) end
  for _, update in ipairs(changes.host_updates or {}) do update_host(session, unpack(update)) end
  if (changes.max_waiting or 0) > 0 then evict_excess(changes.max_waiting) end
  increment_counters(changes)
end

-- Starts a session, and creates the crawl if it does not exist.
function write_operations.join_crawl()
  if not crawl.id then
    crawl = request.new_crawl
    crawl.id = request.id
    crawl.shapes = cmsgpack.pack(crawl.shapes)
    crawl.last_id = time_to_id(now)
    crawl.era, crawl.calm_at = 0, 0
    crawl.rows, crawl.arrivals = 0, 0
    crawl.next_stage, crawl.next_chunk = 1, 0
    detect_restart()
  end
  crawl.forgets = crawl.forgets or request.forget_done
  renew_session(request.session)
  update_index('hungry', request.session, 0)
  return {crawl.id, crawl.lease_seconds}
end

-- Applies request.changes once for each sequence number, and grants request.lease_request if
-- there is one. For an expired session it applies nothing, and starts request.next_session.
function write_operations.sync_changes()
  local session = request.session
  local last_sync_key = prefix .. 'last:' .. session
  local last_number, last_reply = unpack(call('HMGET', last_sync_key, 'number', 'reply'))
  last_number = tonumber(last_number) or 0
  local is_applied = request.sequence_number <= last_number
  -- A gap in the sequence numbers shows that Redis has lost writes.
  if request.sequence_number > last_number + 1 and get_session_expiry(session) > now then
    begin_epoch()
  end
  if get_session_expiry(session) <= now then
    if call('EXISTS', prefix .. 'last:' .. request.next_session) == 0 then
      renew_session(request.next_session)
    end
    return {is_expired = true, is_applied = is_applied, epoch = crawl.era}
  end
  renew_session(session)
  if is_applied then return cjson.decode(last_reply) end
  for name, value in pairs(request.metadata or {}) do
    call('HSET', prefix .. 'notes', name, value)
  end
  apply_changes(session, request.changes)
  reap_expired_sessions()
  local lease_request = request.lease_request
  if lease_request and lease_request.requeue_due_revisits then requeue_due_visits(BATCH_SIZE) end
  local reply = {epoch = crawl.era, leases = lease_request and grant_leases(session, lease_request)}
  call('HSET', last_sync_key, 'number', request.sequence_number, 'reply', cjson.encode(reply))
  return reply
end

function write_operations.leave_crawl()
  call('ZADD', prefix .. 'sessions', 0, request.session)
  reap_expired_sessions()
end

-- Applies changes from a process that is not a worker, once for each request.token.
function write_operations.add_changes()
  if call('SET', prefix .. 'added:' .. request.token, 1, 'NX', 'EX', 3600) then
    apply_changes(nil, request.changes)
  end
end

-- Returns the zero-based indexes of the unseen keys in request.keys.
function read_operations.filter_unseen()
  -- Checking very many links may delay a worker's next sync, so this renews its session too.
  if request.session and get_session_expiry(request.session) > now then
    renew_session(request.session)
  end
  local indexes = {}
  for index, hashes in ipairs(request.hashes) do
    if not is_seen(request.keys[index], hashes) then indexes[#indexes + 1] = index - 1 end
  end
  return indexes
end
