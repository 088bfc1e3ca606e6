-- Write batching. Many writes to one key cost far less as one command.
-- Reads do not see a batched write until it is flushed.

local MAX_BATCH_ARGUMENTS = 1000
local pending_commands = {}

local function flush_command(arguments)
  if arguments.n > 2 then call(unpack(arguments, 1, arguments.n)) end
  arguments.n = 2
end

-- Buffers a command with two or four arguments after its key. All batched writes to one key must
-- use the same command.
local function call_batched(command, key, first, second, third, fourth)
  local arguments = pending_commands[key]
  if not arguments then
    arguments = {command, key, n = 2}
    pending_commands[key] = arguments
  end
  local count = arguments.n
  arguments[count + 1], arguments[count + 2] = first, second
  arguments.n = count + 2
  if third then
    arguments[count + 3], arguments[count + 4] = third, fourth
    arguments.n = count + 4
  end
  if count >= MAX_BATCH_ARGUMENTS then flush_command(arguments) end
end

local function flush_batches()
  for _, arguments in pairs(pending_commands) do flush_command(arguments) end
  pending_commands = {}
end
