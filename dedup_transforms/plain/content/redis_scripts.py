"""The Lua that Redis runs. Every script may be repeated, and changes no answer by that.

Writing a key and then losing the reply must not hide a message that no one has handled, whichever process
its retry reaches. So `filter` has two steps:

1. *Reserve* writes the call's token to the keys that are absent, and lists the token as open. A key whose
   token is open hides nothing, so a call that fails here, wholly or in part, has marked nothing.
2. *Settle* closes the token. Where calls contest a key, the first to settle takes it.

A lease is a key of its own, which those two steps never read, in this version or an earlier one.
"""

from typing import Final

# KEYS[1] lists the open tokens, each scored with a time by which all its keys have expired. A token followed
# by "!" says that another call has taken some of its keys. A replica may still hold a key that was
# forgotten, so no duplicate is reported without a write, if an empty one, which a replica refuses.
_PRELUDE: Final = """
local open, token, lifetime = KEYS[1], ARGV[1], ARGV[2]
local now = redis.call('TIME')[1] * 1000
local function list(member)
  local keep = lifetime + 60000
  redis.call('ZADD', open, now + keep, member)
  if redis.call('PTTL', open) < keep then redis.call('PEXPIRE', open, keep) end
end
local function insist_on_primary() redis.call('ZREM', open, '') end
local holders = #KEYS > 1 and redis.call('MGET', unpack(KEYS, 2)) or {}
local verdicts = {}
"""
# Answers a letter a key: w for won, c for contested, d for duplicate.
RESERVE: Final = (
    _PRELUDE
    + """
local listed, known = false, {[token] = 'w'}
for i, holder in ipairs(holders) do
  if not holder then
    if not listed then list(token); listed = true end
    redis.call('PSETEX', KEYS[i + 1], lifetime, token)
    verdicts[i] = 'w'
  else
    known[holder] = known[holder] or (redis.call('ZSCORE', open, holder) and 'c' or 'd')
    verdicts[i] = known[holder]
    if ARGV[3] == 'sliding' and verdicts[i] == 'd' then redis.call('PEXPIRE', KEYS[i + 1], lifetime) end
  end
end
if not listed then insist_on_primary() end
return table.concat(verdicts)
"""
)
# With no keys it closes the token, or answers nil if the keys must be looked at. Removing comes first
# because a script that has begun to write may finish on a full server.
SETTLE: Final = (
    _PRELUDE
    + """
if #KEYS == 1 and redis.call('ZSCORE', open, token .. '!') then return nil end
redis.call('ZREM', open, token, token .. '!')
redis.call('ZREMRANGEBYSCORE', open, '-inf', now)
for i, holder in ipairs(holders) do
  verdicts[i] = 'w'
  if not holder or redis.call('ZSCORE', open, holder) then
    if holder then list(holder .. '!') end
    redis.call('PSETEX', KEYS[i + 1], lifetime, token)
  elseif holder ~= token then
    verdicts[i] = 'd'
  end
end
return table.concat(verdicts)
"""
)

# KEYS[2] is the message and KEYS[3] its lease, which lasts for ARGV[4].
TAKE_LEASE: Final = (
    _PRELUDE
    + """
local marker, lessee = holders[1], holders[2]
if marker and not redis.call('ZSCORE', open, marker) then
  insist_on_primary()
  if ARGV[3] == 'sliding' then redis.call('PEXPIRE', KEYS[2], lifetime) end
  return 'marked'
end
if lessee and lessee ~= token then return 'leased' end
redis.call('PSETEX', KEYS[3], ARGV[4], token)
return 'new'
"""
)
# Answers whether the lease was still held. The empty write comes first, so that a full server lets it finish.
MARK_LEASED: Final = (
    _PRELUDE
    + """
local marker, lessee = holders[1], holders[2]
if marker == token then return 1 end
insist_on_primary()
if marker and redis.call('ZSCORE', open, marker) then list(marker .. '!') end
redis.call('PSETEX', KEYS[2], lifetime, token)
return lessee == token and redis.call('DEL', KEYS[3]) or 0
"""
)
FREE_LEASE: Final = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
# ARGV has a token and a length for each lease. One that has ended stays so: its block may have ended too.
RENEW_LEASES: Final = """
for i, lease in ipairs(KEYS) do
  if redis.call('GET', lease) == ARGV[2 * i - 1] then redis.call('PEXPIRE', lease, ARGV[2 * i]) end
end
"""
