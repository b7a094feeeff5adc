-- Reads what follows a cursor, appends an entry, and drops what is past the bounds. With an empty
-- entry it only reads.
--
-- Layout 1:
--   {prefix}:meta  a hash of `layout`, `agreement`, `epoch`, the last entry's `sequence` and time
--                  (`us`), and the `skew` that is added to the server's clock
--   {prefix}:log   a stream with ids `<ms>-<sequence>`, and the fields `us` and `entry`
-- Every later layout must keep `layout` in that hash, so that older nodes can tell.

-- luacheck: std lua51, read globals redis KEYS ARGV

local EXPIRY_MS = 600000

local meta, log = KEYS[1], KEYS[2]
-- Agreements and epochs are compared as text, since a Lua number holds only 53 bits.
local layout, agreement, cursor_epoch = ARGV[1], ARGV[2], ARGV[3]
local cursor_ms, cursor_sequence = tonumber(ARGV[4]), tonumber(ARGV[5])
local max_age_ms, max_entries, page = tonumber(ARGV[6]), ARGV[7], tonumber(ARGV[8])
local entry = ARGV[9]

local function digits(number)
  return string.format('%.0f', number)
end

local function id(ms, sequence)
  return digits(ms) .. '-' .. digits(sequence)
end

local function position(item)
  local ms, sequence = string.match(item[1], '(%d+)-(%d+)')
  return tonumber(ms), tonumber(sequence)
end

local function foreign(key, kind)
  return redis.error_reply('FOREIGNKEY ' .. key .. ' ' .. kind)
end

-- Every refusal comes before the first write.
local stored = {}
local meta_kind = redis.call('TYPE', meta).ok
if meta_kind == 'hash' then
  stored = redis.call('HMGET', meta, 'layout', 'agreement', 'epoch', 'sequence', 'us', 'skew')
  if (tonumber(stored[1]) or 0) > tonumber(layout) then
    return redis.error_reply('NEWERLAYOUT ' .. stored[1])
  elseif stored[1] ~= layout then
    return foreign(meta, meta_kind)
  elseif stored[2] ~= agreement then
    return redis.error_reply('DISAGREEMENT between nodes')
  end
elseif meta_kind ~= 'none' then
  return foreign(meta, meta_kind)
end
local log_kind = redis.call('TYPE', log).ok
if log_kind ~= 'stream' and log_kind ~= 'none' then
  return foreign(log, log_kind)
end
local newest = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
if newest and newest[2][1] ~= 'us' then
  return foreign(log, log_kind)
end

local time = redis.call('TIME')
local clock = time[1] * 1000000 + time[2]
local epoch, appended, last, skew = stored[3], tonumber(stored[4]), tonumber(stored[5]), tonumber(stored[6])
local is_whole = epoch and appended and last and skew and newest
  and newest[1] == id(math.floor(last / 1000), appended)
local is_start = cursor_epoch == '0' and cursor_ms == 0 and cursor_sequence == 0
if not is_whole and entry == '' then
  return { '0', 0, 0, 0, is_start and 0 or 1, {} }
elseif not is_whole then
  -- A user who may not set an expiry is stopped here, before there is a key that lacks one.
  redis.call('PEXPIRE', log, EXPIRY_MS)
  redis.call('DEL', log)
  epoch, appended, last, skew = digits(clock), 0, 0, 0
end
-- When the server's clock steps back, as it may in a failover, ours goes on from where it was.
skew = math.max(skew, last - clock)
local now = clock + skew
local now_ms = math.floor(now / 1000)

-- The cursor's own entry is looked for by its id, because a replica that was behind when it was
-- promoted gives the same numbers to other entries.
local items
if cursor_epoch == epoch and cursor_sequence <= appended then
  local found = redis.call('XRANGE', log, ARGV[4] .. '-' .. ARGV[5], '+', 'COUNT', page + 1)
  if found[1] then
    local ms, sequence = position(found[1])
    if ms == cursor_ms and sequence == cursor_sequence then
      table.remove(found, 1)
      items = found
    elseif sequence == cursor_sequence + 1 and cursor_sequence == appended - redis.call('XLEN', log) then
      found[page + 1] = nil
      items = found
    end
  end
end
local has_gap = not items and not is_start
items = items or redis.call('XRANGE', log, '-', '+', 'COUNT', page)

local entries = {}
for index, item in ipairs(items) do
  entries[index] = { now - item[2][2], item[2][4] }
end
local has_more = #items > 0 and items[#items][1] ~= newest[1]
local ms, sequence = now_ms, appended + 1
if has_more then
  ms, sequence = position(items[#items])
elseif entry == '' then
  ms, sequence = position(newest)
end
local answer = { epoch, ms, sequence, has_more and 1 or 0, has_gap and 1 or 0, entries }
if entry == '' then
  return answer
end

redis.call('XADD', log, 'MAXLEN', max_entries, id(now_ms, appended + 1), 'us', digits(now), 'entry', entry)
redis.call('PEXPIRE', log, EXPIRY_MS)
redis.call('HSET', meta, 'layout', layout, 'agreement', agreement, 'epoch', epoch,
  'sequence', digits(appended + 1), 'us', digits(now), 'skew', digits(skew))
redis.call('PEXPIRE', meta, EXPIRY_MS)
redis.call('XTRIM', log, 'MINID', digits(math.max(0, now_ms - max_age_ms)))

return answer
