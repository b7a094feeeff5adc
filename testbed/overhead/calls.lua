-- For wrk: posts the body in the file that it is given, numbered, and prints the figures as JSON. A second
-- argument is a pause between calls, in milliseconds.
-- luacheck: globals init request delay done wrk

local pieces = {}
local number = 0

function init(arguments)
  wrk.method = 'POST'
  wrk.headers['content-type'] = 'application/json'
  wrk.headers['x-api-key'] = 'sk-ant-api03-' .. string.rep('x', 95)
  wrk.headers['anthropic-version'] = '2023-06-01'
  wrk.body = assert(io.open(arguments[1])):read('*a')
  for piece in (wrk.format() .. '@@@@@@@@'):gmatch('(.-)@@@@@@@@') do
    pieces[#pieces + 1] = piece
  end
  if arguments[2] then
    delay = function() return tonumber(arguments[2]) end
  end
end

function request()
  number = number + 1
  return table.concat(pieces, string.format('%08d', number))
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(string.format('{"calls":%d,"failed":%d,"median_us":%d}', summary.requests, failed, latency:percentile(50)))
end
