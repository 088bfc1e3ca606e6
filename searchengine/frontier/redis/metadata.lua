-- Counters, job metadata and the feed of start URLs.
--
--   counters   name -> count, for the job's statistics
--   tallies    name -> count, for the keyed counters
--   notes      name -> value, for the job metadata
--   fed        the items of the feed's current batch

function read_operations.get_crawl_id()
  return crawl.id
end

function read_operations.get_counters()
  return call('HGETALL', prefix .. 'counters')
end

function read_operations.get_keyed_counters()
  return call('HMGET', prefix .. 'tallies', unpack(request.names))
end

-- Returns a batch of the nonzero keyed counters under request.prefix, and the next cursor or false.
function read_operations.scan_keyed_counters()
  local cursor, fields =
    unpack(call('HSCAN', prefix .. 'tallies', request.cursor or '0', 'COUNT', BATCH_SIZE))
  local counters = {}
  for index = 1, #fields, 2 do
    local name, count = fields[index], fields[index + 1]
    if count ~= '0' and string.sub(name, 1, #request.prefix) == request.prefix then
      counters[#counters + 1] = {name, count}
    end
  end
  return {counters, cursor ~= '0' and cursor}
end

function write_operations.delete_keyed_counters()
  call('HDEL', prefix .. 'tallies', unpack(request.names))
end

function read_operations.get_metadata()
  local metadata = {}
  for _, name in ipairs(call('HKEYS', prefix .. 'notes')) do
    if string.sub(name, 1, #request.prefix) == request.prefix then
      metadata[name] = call('HGET', prefix .. 'notes', name)
    end
  end
  return metadata
end

function write_operations.set_metadata()
  if not is_caller_epoch_current() then return end
  for name, value in pairs(request.metadata) do
    if value == cjson.null then
      call('HDEL', prefix .. 'notes', name)
    else
      call(request.overwrite and 'HSET' or 'HSETNX', prefix .. 'notes', name, value)
    end
  end
end

-- Removes and returns up to limit items of the list, set or sorted set at feed_key.
local function pop_feed_items(feed_key, limit)
  local key_type = call('TYPE', feed_key).ok
  local items = {}
  if key_type == 'list' then
    items = call('LRANGE', feed_key, 0, limit - 1)
    call('LTRIM', feed_key, limit, -1)
  elseif key_type == 'set' then
    items = call('SPOP', feed_key, limit)
  elseif key_type == 'zset' then
    items = call('ZREVRANGE', feed_key, 0, limit - 1)
    call('ZREMRANGEBYRANK', feed_key, -limit, -1)
  end
  return items
end

-- Returns the name and the items of the current batch. It stays in `fed`, where every worker reads
-- it, until one acknowledges it. Items are arbitrary bytes, so they are percent-encoded.
function write_operations.read_feed()
  local items = call('LRANGE', prefix .. 'fed', 0, -1)
  if not items[1] then
    items = pop_feed_items(request.feed_key, request.limit)
    if items[1] then
      call('RPUSH', prefix .. 'fed', unpack(items))
      crawl.batch = request.batch_name
    end
  end
  for index, item in ipairs(items) do
    items[index] = string.gsub(item, '[%%\128-\255]', function(byte)
      return string.format('%%%02x', string.byte(byte))
    end)
  end
  return {crawl.batch or '', items}
end

function write_operations.acknowledge_feed_batch()
  if is_caller_epoch_current() and crawl.batch == request.batch_name then
    call('DEL', prefix .. 'fed')
  end
end
