-- Runs request.operation. The reply is a JSON object with `result`, or with `is_missing` if the
-- crawl does not exist, or with `stored_version` if the crawl has another format version.

local operation = request.operation
local is_migration = operation == 'migrate_batch' or operation == 'get_longest_session_ttl'
if crawl.id and (crawl.version ~= request.version or crawl.migration) and not is_migration then
  return cjson.encode({stored_version = crawl.version})
end
if operation ~= 'join_crawl' and (not crawl.id or (request.id or crawl.id) ~= crawl.id) then
  return cjson.encode({is_missing = true})
end
if read_operations[operation] then
  return cjson.encode({result = read_operations[operation]()})
end

-- When it is out of memory, Redis rejects only a script's first write, and only if that write may
-- allocate. With HSETNX first, a run therefore applies either completely or not at all. Leaving
-- needs no memory, so it starts with a DEL.
if operation == 'leave_crawl' then call('DEL', prefix .. 'last:' .. request.session) end
call('HSETNX', prefix .. 'counters', 'hosts', 0)
if crawl.id then detect_restart() end
local result = write_operations[operation]()
save_hosts()
save_crawl()
return cjson.encode({result = result})
