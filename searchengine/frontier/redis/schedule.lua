-- The revisit schedule of a continuous crawl. A row that has a next visit also has a history.
--
--   booked   the keys of scheduled URLs, by due time
--   called   the keys of URLs that were requeued for their visit and are unfinished, by due time

local function schedule_visit(row, delay_seconds, rank, extra, history)
  row.rank = rank
  row.extra = extra
  row.history = history
  call('ZREM', prefix .. 'called', row.key)
  call('ZADD', prefix .. 'booked', now + delay_seconds, row.key)
end

local function expedite_visit(key)
  local due = call('ZSCORE', prefix .. 'booked', key)
  if due and tonumber(due) > now then call('ZADD', prefix .. 'booked', now, key) end
end

local function requeue_due_visits(limit)
  local visits =
    call('ZRANGEBYSCORE', prefix .. 'booked', '-inf', now, 'WITHSCORES', 'LIMIT', 0, limit)
  for index = 1, #visits, 2 do
    local row = read_row(visits[index])
    call('ZREM', prefix .. 'booked', row.key)
    call('ZADD', prefix .. 'called', visits[index + 1], row.key)
    if row.queue >= DONE then requeue_row(dequeue_row(row)) end
  end
end

-- Returns nil for an excluded row, whose visit was cancelled.
local function get_seconds_until_visit(key)
  local due = call('ZSCORE', prefix .. 'booked', key) or call('ZSCORE', prefix .. 'called', key)
  return due and due - now or nil
end

-- Returns the fields of a RevisitCounts.
function read_operations.count_revisits()
  local counts = {}
  for index, max_due in ipairs({'+inf', now, now - request.overdue_seconds}) do
    counts[index] = call('ZCOUNT', prefix .. 'booked', '-inf', max_due)
      + call('ZCOUNT', prefix .. 'called', '-inf', max_due)
  end
  return counts
end
