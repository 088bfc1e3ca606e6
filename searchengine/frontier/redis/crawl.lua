-- The crawl record, the clock, document ids and restart detection.
-- KEYS[1] is the key of the crawl record, and ARGV[1] is the request, as JSON.
-- No key of a live crawl has an expiry, so only an allkeys policy could evict one.
--
-- The crawl record is a MessagePack map. Its field names are a stored format:
--
--   id, version                     the crawl's id and format version
--   clock, skew                     the time of the last write, and the offset from TIME
--   server, began                   the identity of the server process that last wrote
--   era                             the epoch: the number of restarts and failovers detected
--   calm_at                         the time until which leases of the last epoch may be in use
--   last_id                         the highest reserved document id
--   session_seconds, lease_seconds  how long a session and its leases last without a sync
--   arrivals                        the number of URLs added
--   forgets                         whether the rows of finished URLs are deleted
--   rows, shapes, chunk_bits        the Bloom filter's key count, stage sizes and string size
--   next_stage, next_chunk          the Bloom filter's next string to allocate
--   capped                          the cursor of the scan that indexes evictable URLs
--   batch                           the name of the current batch of the start URL feed
--   migration                       the cursor of an unfinished migration

local call = redis.call
local request = cjson.decode(ARGV[1])

-- The operations that a request may name.
local read_operations = {}
local write_operations = {}

local crawl = cmsgpack.unpack(call('GET', KEYS[1]) or cmsgpack.pack({}))
local counter_deltas = {}

local MAX_ROUND_TRIP_SECONDS = 30

-- Returns the server's time, corrected for each step of its clock. request.elapsed_seconds is the
-- time since the caller last ran this operation, so it bounds the time since the last write.
local function get_monotonic_time()
  local time = call('TIME')
  local current = time[1] + time[2] / 1e6 + (crawl.skew or 0)
  local previous = crawl.clock or current
  local has_jumped = request.elapsed_seconds
    and current > previous + request.elapsed_seconds + MAX_ROUND_TRIP_SECONDS
  local corrected = has_jumped and previous or math.max(previous, current)
  crawl.skew = (crawl.skew or 0) + corrected - current
  crawl.clock = corrected
  return corrected
end

local now = get_monotonic_time()

-- Keys include the crawl's id, so that a new crawl inherits nothing from a deleted one.
local prefix = KEYS[1] .. ':' .. (crawl.id or request.id or '') .. ':'

local function increment_counter(name, amount)
  counter_deltas[name] = (counter_deltas[name] or 0) + amount
end

local function get_counter(name)
  return (call('HGET', prefix .. 'counters', name) or 0) + (counter_deltas[name] or 0)
end

local function save_crawl()
  for name, amount in pairs(counter_deltas) do
    if amount ~= 0 then call('HINCRBY', prefix .. 'counters', name, amount) end
  end
  call('SET', KEYS[1], cmsgpack.pack(crawl))
end

local IDS_PER_SECOND = 10000
local START_OF_2025 = 1735689600

-- A worker uses an id only after time_to_id(now) has passed it. That value therefore exceeds every
-- id in use even if Redis loses data, and it is far above the ids of an embedded crawl.
local function time_to_id(time)
  return math.floor((time - (crawl.skew or 0) - START_OF_2025) * IDS_PER_SECOND)
end

-- Returns the first of request.count new ids, and the seconds to wait before using them.
function write_operations.reserve_ids()
  local first_id = math.max(crawl.last_id, request.above) + 1
  crawl.last_id = first_id + request.count - 1
  return {string.format('%.0f', first_id), (crawl.last_id - time_to_id(now)) / IDS_PER_SECOND}
end

-- Expires every session after a restart or a failover, which may have lost the last writes. Leases
-- that Redis has lost may be in use until crawl.calm_at, so any host may get a request until then.
local function begin_epoch()
  crawl.era = crawl.era + 1
  crawl.calm_at = now + crawl.lease_seconds + 1
  crawl.last_id = math.max(crawl.last_id, time_to_id(crawl.calm_at))
  for _, session in ipairs(call('ZRANGE', prefix .. 'sessions', 0, -1)) do
    call('ZADD', prefix .. 'sessions', 0, session)
  end
end

-- Begins an epoch if the server process has changed. Kvrocks has no run_id, so it is identified by
-- its process id and its start time, which is accurate to 2 seconds.
local function detect_restart()
  local info = call('INFO', 'server')
  local server_id = string.match(info, 'run_id:(%x+)')
  if not server_id then
    local time, uptime = string.match(info, 'server_time_usec:(%d+).*uptime_in_seconds:(%d+)')
    local start_time = math.floor(time / 1e6 - uptime)
    if math.abs(start_time - (crawl.began or 0)) > 2 then crawl.began = start_time end
    server_id = string.match(info, 'process_id:(%d+)') .. ' ' .. crawl.began
  end
  if crawl.server and crawl.server ~= server_id then begin_epoch() end
  crawl.server = server_id
end

-- Returns whether no epoch has begun since the caller's last commit, so that none is lost.
local function is_caller_epoch_current()
  return not request.epoch or request.epoch == crawl.era
end
