# The hook inside `enforcer run`, where there may be no Python: `bash /run/enforcer/hook HARNESS`. It starts nothing.
LC_ALL=C
reply="denied because there is no verdict: enforcer serve has not answered"
IFS= read -r -N 16777216 -t 20 payload
if exec 3<>/dev/tcp/127.0.0.1/43181; then
  (IFS=$'\n'; set -f; lines=($payload); IFS=$'\r'; printf 'hook %s\0\0\0%s\n' "$1" "${lines[*]}" >&3) &&
    while IFS= read -r -N 1 -t 20 first <&3; do # While the call is held, a space comes each second.
      [ "$first" = ' ' ] && continue
      IFS= read -r -t 20 answer <&3 && reply=$first$answer
      break
    done
fi
if [ "$reply" = allow ]; then
  echo '{}'
  exit 0
fi
reason=${reply#deny }
printf '%s\n' "$reason" >&2
reason=${reason//\\/\\\\}
printf '{"decision": "block", "reason": "%s"}\n' "${reason//\"/\\\"}"
exit 2
