-- Looking up and listing URLs, and requeueing errors.

-- Returns the fields of a StoredEntry.
local function encode_stored_entry(row)
  local due_in_seconds = row.history and get_seconds_until_visit(row.key)
  return {encode_entry(row), row.queue, row.reason, due_in_seconds}
end

function read_operations.find_entry()
  local row = read_row(request.key)
  return {row and encode_stored_entry(row) or nil}
end

function read_operations.list_recent_errors()
  local entries = {}
  for index, key in ipairs(list_top_members('errors', request.limit)) do
    entries[index] = encode_stored_entry(read_row(key))
  end
  return entries
end

-- Requeues the matching errors of the batch after the arrival number request.cursor. Returns their
-- count, and the next cursor or false after the last batch.
function write_operations.requeue_errors()
  local min_arrival = (request.cursor or 0) + 1
  local keys =
    call('ZRANGEBYSCORE', prefix .. 'errors', min_arrival, '+inf', 'LIMIT', 0, BATCH_SIZE)
  local reason_prefix = request.cause and request.cause .. ':'
  local requeued_count = 0
  local row
  for _, key in ipairs(keys) do
    row = read_row(key)
    local has_cause = not reason_prefix
      or string.sub(row.reason .. ':', 1, #reason_prefix) == reason_prefix
    if has_cause and (request.host or row.host) == row.host then
      requeue_row(dequeue_row(row))
      requeued_count = requeued_count + 1
    end
  end
  return {requeued_count, #keys == BATCH_SIZE and row.arrival}
end

-- Returns a batch of the rows in a sorted set, and the next cursor or false.
local function scan_sorted_set(set, cursor, read_member)
  local next_cursor, fields =
    unpack(call('ZSCAN', prefix .. set, cursor or '0', 'COUNT', BATCH_SIZE))
  local rows = {}
  for index = 1, #fields, 2 do rows[#rows + 1] = read_member(fields[index]) end
  return rows, next_cursor ~= '0' and next_cursor
end

-- Returns a batch of all rows, and the next cursor or false. A cursor is 'BUCKET HSCAN_CURSOR'.
local function scan_all_rows(cursor)
  local bucket_index, bucket_cursor = string.match(cursor or '1 0', '(%d+) (%d+)')
  local rows, next_cursor = scan_bucket(bucket_index, bucket_cursor, BATCH_SIZE)
  bucket_index = bucket_index + (next_cursor == '0' and 1 or 0)
  return rows, bucket_index <= #KEY_CHARACTERS and bucket_index .. ' ' .. next_cursor
end

-- Returns the matching entries of one batch, and the next cursor or false after the last batch.
function read_operations.scan_entries()
  local rows, cursor
  if request.queue == ERROR then
    rows, cursor = scan_sorted_set('errors', request.cursor, read_row)
  elseif request.queue == WAITING and request.host then
    rows, cursor = scan_sorted_set('waiting:' .. request.host, request.cursor, read_member_row)
  else
    rows, cursor = scan_all_rows(request.cursor)
  end
  local entries = {}
  for _, row in ipairs(rows) do
    local cause = string.match(row.reason, '^[^:\t]*')
    if (request.queue or row.queue) == row.queue and (request.host or row.host) == row.host
        and (request.cause or cause) == cause then
      entries[#entries + 1] = encode_stored_entry(row)
    end
  end
  return {entries, cursor}
end
