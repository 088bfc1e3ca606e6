-- URL rows and their four queues. A URL's key is 11 base64 characters, since a Lua number cannot
-- hold 64 bits. A URL counts as seen as soon as it has a row. It is added to the Bloom filter only
-- when it is finished, in the run that may delete the row: setting the bits costs more than adding
-- the row, and most URLs are never fetched.
--
--   urls:C         key -> row, for the keys that start with the character C
--   waiting:HOST   queue members (the arrival number, then the key), by rank
--   running:HOST   keys
--   errors         keys, by arrival number
--   evictable      in a crawl with FRONTIER_MAX_WAITING, queue members by rank

local WAITING, RUNNING, DONE, ERROR = 0, 1, 2, 3
local QUEUE_NAMES = {[0] = 'waiting', 'running', 'done', 'error'}
local EVICTED = 'evicted'
local KEY_CHARACTERS = 'ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/'
-- The number of rows that one run scans or moves where the request sets no limit.
local BATCH_SIZE = 2000

-- The reasons of rows that an edit of the scope may requeue. Those rows are never deleted.
local OUT_OF_SCOPE_REASONS = {
  ['refused\tscope\t'] = true, ['refused\tallow\t'] = true, ['refused\tdeny\t'] = true,
}

local function get_bucket_key(key)
  return prefix .. 'urls:' .. string.sub(key, 1, 1)
end

local function is_seen(key, hashes)
  return call('HEXISTS', get_bucket_key(key), key) == 1 or (crawl.forgets and is_in_bloom(hashes))
end

local function unpack_row(key, packed)
  local queue, retry_count, arrival, reason, host, is_https, url_tail, depth, rank, parent_key,
    extra, history = cmsgpack.unpack(packed)
  return {
    key = key, queue = queue, retry_count = retry_count, arrival = arrival, reason = reason,
    host = host, is_https = is_https, url_tail = url_tail, depth = depth, rank = rank,
    parent_key = parent_key, extra = extra, history = history,
  }
end

local function pack_row(row)
  local packed = cmsgpack.pack(
    row.queue, row.retry_count, row.arrival, row.reason, row.host, row.is_https, row.url_tail,
    row.depth, row.rank, row.parent_key, row.extra)
  return row.history and packed .. cmsgpack.pack(row.history) or packed
end

local function read_row(key)
  local packed = call('HGET', get_bucket_key(key), key)
  return packed and unpack_row(key, packed)
end

-- Returns one HSCAN step of the rows in a bucket, and the next cursor, which is '0' at the end.
-- bucket_index is a position in KEY_CHARACTERS.
local function scan_bucket(bucket_index, cursor, count)
  local bucket_key = get_bucket_key(string.sub(KEY_CHARACTERS, bucket_index))
  local next_cursor, fields = unpack(call('HSCAN', bucket_key, cursor, 'COUNT', count))
  local rows = {}
  for index = 1, #fields, 2 do rows[#rows + 1] = unpack_row(fields[index], fields[index + 1]) end
  return rows, next_cursor
end

-- Members with equal scores sort by their bytes, and so by arrival.
local function get_queue_member(row)
  return struct.pack('>I6', row.arrival) .. row.key
end

local function read_member_row(member)
  return read_row(string.sub(member, 7))
end

-- Returns the fields of an Entry. cjson keeps only 14 digits, so the rank is sent as a string.
local function encode_entry(row)
  local url = (row.is_https and 'https://' or 'http://') .. row.host .. row.url_tail
  local rank = string.format('%.17g', row.rank)
  return {
    row.key, url, row.host, row.depth, rank, row.parent_key, row.extra, row.retry_count,
    row.history or '',
  }
end

local function is_evictable(row)
  return crawl.capped and row.queue == WAITING and row.depth > 0 and row.extra == ''
end

local function update_queue_counts(row, amount)
  increment_counter(QUEUE_NAMES[row.queue], amount)
  if row.queue == WAITING then
    local host = get_host_for_update(row.host)
    host.waiting_count = host.waiting_count + amount
  elseif row.queue == ERROR then
    local host = get_host_for_update(row.host)
    host.error_count = host.error_count + amount
    host.is_error_count_changed = true
    increment_counter('error/' .. string.match(row.reason, '^[^:]*'), amount)
  end
end

-- Removes a row from its queue and returns it. The caller may change it, and must enqueue it again.
local function dequeue_row(row)
  update_queue_counts(row, -1)
  if row.queue == WAITING then
    call('ZREM', prefix .. 'waiting:' .. row.host, get_queue_member(row))
    if is_evictable(row) then call('ZREM', prefix .. 'evictable', get_queue_member(row)) end
  elseif row.queue == RUNNING then
    call('SREM', prefix .. 'running:' .. row.host, row.key)
  elseif row.queue == ERROR then
    call('ZREM', prefix .. 'errors', row.key)
  end
  return row
end

-- Adds a row to a queue and saves it, or under crawl.forgets deletes a finished row that is no
-- longer needed. write is call, unless the caller passes call_batched.
local function enqueue_row(row, queue, write)
  write = write or call
  row.queue = queue
  update_queue_counts(row, 1)
  if queue == WAITING then
    local member = get_queue_member(row)
    write('ZADD', prefix .. 'waiting:' .. row.host, row.rank, member)
    if is_evictable(row) then write('ZADD', prefix .. 'evictable', row.rank, member) end
  elseif queue == RUNNING then
    call('SADD', prefix .. 'running:' .. row.host, row.key)
  elseif queue == ERROR then
    call('ZADD', prefix .. 'errors', row.arrival, row.key)
  elseif crawl.forgets and row.reason ~= EVICTED and not OUT_OF_SCOPE_REASONS[row.reason]
      and not row.history then
    return call('HDEL', get_bucket_key(row.key), row.key)
  end
  write('HSET', get_bucket_key(row.key), row.key, pack_row(row))
end

-- An addition is {hashes, key, host, is_https, url_tail, depth, rank, parent_key, extra}.
local function create_row(addition)
  local _, key, host, is_https, url_tail, depth, rank, parent_key, extra = unpack(addition)
  crawl.arrivals = crawl.arrivals + 1
  return {
    key = key, retry_count = 0, arrival = crawl.arrivals, reason = '', host = host,
    is_https = is_https, url_tail = url_tail, depth = depth, rank = rank, parent_key = parent_key,
    extra = extra,
  }
end

local function add_unseen_rows(additions)
  local added_keys = {}
  for _, addition in ipairs(additions) do
    local hashes, key = addition[1], addition[2]
    if not added_keys[key] and not is_seen(key, hashes) then
      added_keys[key] = true
      enqueue_row(create_row(addition), WAITING, call_batched)
    end
  end
  flush_batches()
end

-- Adds a dequeued row to the waiting queue, with its retry count and reason cleared.
local function requeue_row(row)
  row.retry_count = 0
  row.reason = ''
  enqueue_row(row, WAITING)
end

-- Requeues a finished URL with the extra of an addition, even if its row has been deleted.
local function requeue_finished(addition)
  local row = read_row(addition[2])
  if row and row.queue >= DONE then
    dequeue_row(row).extra = addition[9]
    requeue_row(row)
  elseif not row and crawl.forgets and is_in_bloom(addition[1]) then
    increment_counter('done', -1)
    requeue_row(create_row(addition))
  end
end

-- Subtracts amount from the rank of a waiting or evicted row. An evicted row waits again.
local function boost_rank(key, amount)
  local row = read_row(key)
  if row and (row.queue == WAITING or row.reason == EVICTED) then
    dequeue_row(row)
    row.rank = row.rank - amount
    row.reason = ''
    enqueue_row(row, WAITING)
  end
end

-- Indexes a batch of the rows that were waiting before the crawl got a limit on waiting URLs.
-- Returns true once all are indexed. crawl.capped is {bucket index, HSCAN cursor}.
local function index_evictable_rows()
  crawl.capped = crawl.capped or {1, '0'}
  local scan = crawl.capped
  local scanned_count = 0
  while scan[1] <= #KEY_CHARACTERS and scanned_count < BATCH_SIZE do
    local rows, cursor = scan_bucket(scan[1], scan[2], 500)
    for _, row in ipairs(rows) do
      if is_evictable(row) then
        call('ZADD', prefix .. 'evictable', row.rank, get_queue_member(row))
      end
    end
    scan[1] = scan[1] + (cursor == '0' and 1 or 0)
    scan[2] = cursor
    scanned_count = scanned_count + #rows
  end
  return scan[1] > #KEY_CHARACTERS
end

local function evict_excess(max_waiting)
  local excess_count = math.min(get_counter('waiting') - max_waiting, 2 * BATCH_SIZE)
  if not index_evictable_rows() or excess_count <= 0 then return end
  for _, member in ipairs(list_top_members('evictable', excess_count)) do
    local row = dequeue_row(read_member_row(member))
    row.reason = EVICTED
    enqueue_row(row, DONE)
  end
end

-- Finishes each {key, reason} of request.reasons, whatever its queue, and cancels its next visit.
function write_operations.exclude_entries()
  for _, pair in ipairs(request.reasons) do
    local row = read_row(pair[1])
    if row then
      dequeue_row(row)
      row.reason = pair[2]
      row.retry_count = 0
      call('ZREM', prefix .. 'booked', row.key)
      call('ZREM', prefix .. 'called', row.key)
      enqueue_row(row, DONE)
    end
  end
end
