-- A scalable Bloom filter with the stage sizes of bloom/sizing.py. Each stage is split into strings
-- of crawl.chunk_bits bits. A URL's `hashes` are the three numbers of bloom_hashes.py, concatenated
-- as 16 hex digits each.

local format = string.format
local stage_sizes

-- Returns the capacity, the slice count and the bits per slice of a stage.
local function get_stage_size(stage)
  stage_sizes = stage_sizes or cmsgpack.unpack(crawl.shapes)
  return unpack(stage_sizes[stage])
end

-- Returns the stage that holds the key_number-th key. Both count from 1.
local function find_stage(key_number)
  local stage = 0
  repeat
    stage = stage + 1
    key_number = key_number - get_stage_size(stage)
  until key_number <= 0
  return stage
end

local function get_chunk_key(stage, chunk)
  return format('%sbloom:%d:%d', prefix, stage, chunk)
end

local function parse_hash(hashes, start)
  return tonumber('0x' .. string.sub(hashes, start, start + 15))
end

-- Calls callback(key, offset) for the URL's bit in each slice of a stage. Returns false as soon as
-- the callback does. Slice i has bit (a + i*b + i*i*c) % slice_bits, which this computes
-- by finite differences.
local function for_each_bit(stage, hashes, callback)
  local _, slice_count, slice_bits = get_stage_size(stage)
  local a, b, c = parse_hash(hashes, 1), parse_hash(hashes, 17), parse_hash(hashes, 33)
  local bit_index = a % slice_bits
  local step = (b + c) % slice_bits
  local step_increment = 2 * c % slice_bits
  local chunk_bits = crawl.chunk_bits
  local chunk_start, chunk_end = 0, 0
  local key
  for slice_start = 0, (slice_count - 1) * slice_bits, slice_bits do
    local offset = slice_start + bit_index
    if offset >= chunk_end then
      local chunk = math.floor(offset / chunk_bits)
      chunk_start = chunk * chunk_bits
      chunk_end = chunk_start + chunk_bits
      key = get_chunk_key(stage, chunk)
    end
    if not callback(key, format('%d', offset - chunk_start)) then return false end
    bit_index = bit_index + step
    step = step + step_increment
    if bit_index >= slice_bits then bit_index = bit_index - slice_bits end
    if step >= slice_bits then step = step - slice_bits end
  end
  return true
end

-- GETBIT is avoided because in Kvrocks it numbers a byte's bits differently from BITFIELD.
local function is_bit_set(key, offset)
  return call('BITFIELD_RO', key, 'GET', 'u1', offset)[1] == 1
end

local function is_in_bloom(hashes)
  for stage = find_stage(crawl.rows), 1, -1 do
    if for_each_bit(stage, hashes, is_bit_set) then return true end
  end
  return false
end

local function set_bit_batched(key, offset)
  call_batched('BITFIELD', key, 'SET', 'u1', offset, '1')
  return true
end

local function add_to_bloom(hashes)
  crawl.rows = crawl.rows + 1
  for_each_bit(find_stage(crawl.rows), hashes, set_bit_batched)
end

-- Allocates the next string of the current stage, or of one that is nearly needed, and returns
-- whether there was one. Otherwise a large stage's first keys would allocate gigabytes at once.
local function allocate_bloom_chunk()
  local stage, chunk = crawl.next_stage, crawl.next_chunk
  if stage > find_stage(crawl.rows * 1.02) then return false end
  local _, slice_count, slice_bits = get_stage_size(stage)
  local remaining_bits = slice_count * slice_bits - chunk * crawl.chunk_bits
  local last_bit = math.min(remaining_bits, crawl.chunk_bits) - 1
  call('BITFIELD', get_chunk_key(stage, chunk), 'INCRBY', 'u1', last_bit, 0)
  if remaining_bits > crawl.chunk_bits then
    crawl.next_chunk = chunk + 1
  else
    crawl.next_stage, crawl.next_chunk = stage + 1, 0
  end
  return true
end

write_operations.allocate_bloom_chunk = allocate_bloom_chunk

-- Returns the filter's key count and the capacity of its first stage.
function read_operations.get_bloom_size()
  return {crawl.rows, (get_stage_size(1))}
end
