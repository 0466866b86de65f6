"""The Redis store's atomic steps. Positions stay text of one width: Lua's numbers are floats."""

PRELUDE = """
local tip, log, messages, order, ids, channels, untrimmed, meta = unpack(KEYS)
local name = ARGV[1]
local function position(key, field)
  return redis.call('HGET', key, field) or '00000000000000000'
end
-- A relay that wrote no `saved` was never told what the ledger had, so its part counts as saved.
local function saved_through()
  local head, saved = unpack(redis.call('HMGET', tip, 'head', 'saved'))
  return saved or (head and head .. ':999') or ''
end
"""

TIP = "return {position(tip, 'head'), position(tip, 'settled'), position(meta, 'floor')}"
SAVED = "return saved_through()"

COMMIT = """
if position(tip, 'head') ~= ARGV[2] then return 0 end
local saved = saved_through()
if ARGV[4] > saved and redis.call('EXISTS', tip) == 1 then
  saved = ARGV[4]
  redis.call('HSET', tip, 'saved', saved)
end
local at, head = 8, nil
for _ = 1, tonumber(ARGV[5]) do
  head = ARGV[at]
  redis.call('XADD', log, head, 'body', ARGV[at + 1])
  at = at + 2
end
if not head then return 1 end
for _ = 1, tonumber(ARGV[6]) do
  redis.call('HSET', messages, ARGV[at], ARGV[at + 1])
  redis.call('ZADD', order, 0, ARGV[at])
  at = at + 2
end
for _ = 1, tonumber(ARGV[7]) do
  redis.call('HSET', ids, ARGV[at], ARGV[at + 1])
  at = at + 2
end
redis.call('HSET', tip, 'head', head, 'saved', saved)
if ARGV[3] ~= '' then
  redis.call('HSET', tip, 'settled', ARGV[3])
  redis.call('ZADD', channels, 'NX', ARGV[8], name)
  redis.call('ZADD', untrimmed, 'NX', ARGV[8], name)
end
redis.call('PUBLISH', tip, head)
return 1
"""

MESSAGES = """
local serials = redis.call(ARGV[2], order, '(' .. ARGV[3], '(' .. ARGV[4], 'LIMIT', 0, ARGV[5])
if #serials == 0 then return {} end
return redis.call('HMGET', messages, unpack(serials))
"""

EXPIRE = """
for _, serial in ipairs(redis.call('ZRANGEBYLEX', order, '-', '(' .. ARGV[2])) do
  redis.call('HDEL', messages, serial)
end
redis.call('ZREMRANGEBYLEX', order, '-', '(' .. ARGV[2])
local known = redis.call('HGETALL', ids)
for i = 1, #known, 2 do
  if string.sub(known[i + 1], 1, 17) < ARGV[2] then redis.call('HDEL', ids, known[i]) end
end
redis.call('ZADD', channels, 'XX', ARGV[2], name)
"""

TRIM = """
local settled = position(tip, 'settled')
if settled < ARGV[2] then
  redis.call('XTRIM', log, 'MINID', settled .. '-1')
  redis.call('ZREM', untrimmed, name)
else
  redis.call('XTRIM', log, 'MINID', ARGV[2])
  redis.call('ZADD', untrimmed, ARGV[2], name)
end
"""

ERASE = """
local head = position(tip, 'head')
if ARGV[2] ~= '' and ARGV[2] ~= head then return end
redis.call('UNLINK', tip, log, messages, order, ids)
redis.call('ZREM', channels, name)
redis.call('ZREM', untrimmed, name)
if head > position(meta, 'floor') then redis.call('HSET', meta, 'floor', head) end
if ARGV[2] == '' then redis.call('HINCRBY', meta, 'erasures', 1) end
redis.call('PUBLISH', tip, 0)
"""

ALL = (TIP, SAVED, COMMIT, MESSAGES, EXPIRE, TRIM, ERASE)
