-- Format migration, one batch of rows in each run. The caller converts a batch's reasons and sends
-- them with the next run. The first run increments the version, which locks out older workers.
-- crawl.migration is the cursor, 'VERSION BUCKET HSCAN_CURSOR'. While it is set, no other
-- operation runs.

-- Returns the seconds until every session has expired.
function read_operations.get_longest_session_ttl()
  local expiry = call('ZRANGE', prefix .. 'sessions', -1, -1, 'WITHSCORES')[2]
  return crawl.migration and 0 or math.min((expiry or 0) - now, crawl.session_seconds)
end

local function save_reason(row, reason)
  row.reason = reason
  call('HSET', get_bucket_key(row.key), row.key, pack_row(row))
end

-- Returns false after the last bucket.
local function format_migration_cursor(bucket_index, bucket_cursor)
  return bucket_index <= #KEY_CHARACTERS
    and string.format('%d %d %s', crawl.version, bucket_index, bucket_cursor)
end

-- Saves the converted batch and returns the next one, or nil once the crawl has request.version.
function write_operations.migrate_batch()
  if request.cursor and request.cursor == crawl.migration then
    for key, reason in pairs(request.reasons) do save_reason(read_row(key), reason) end
    crawl.migration = request.next_cursor or nil
  end
  if not crawl.migration then
    if crawl.version >= request.version then return nil end
    if read_operations.get_longest_session_ttl() > 0 then return {is_in_use = true} end
    crawl.version = crawl.version + 1
    crawl.migration = format_migration_cursor(1, '0')
  end
  local bucket_index, bucket_cursor = string.match(crawl.migration, ' (%d+) (%d+)')
  local rows, next_cursor = scan_bucket(bucket_index, bucket_cursor, BATCH_SIZE)
  local reasons = {}
  for _, row in ipairs(rows) do
    if row.queue == DONE then reasons[#reasons + 1] = {row.key, row.reason} end
  end
  bucket_index = bucket_index + (next_cursor == '0' and 1 or 0)
  return {
    target_version = crawl.version, reasons = reasons, cursor = crawl.migration,
    next_cursor = format_migration_cursor(bucket_index, next_cursor),
  }
end
