# A hook that `enforcer init` gives a harness. After a file tool was denied, it gives the model the reason: the latest
# denial of each file that the payload names, or else the latest of all. It starts nothing, and decides nothing.
LC_ALL=C
IFS= read -r -N 16777216 payload
[[ $payload == *'EACCES: permission denied'* && -r /run/enforcer/denials ]] || exit 0
mapfile -t denials </run/enforcer/denials
((${#denials[@]})) || exit 0

declare -A named
for denial in "${denials[@]}"; do
  target=${denial#*" on '"}
  target=${target%%"' "*}
  [[ $payload == *"/${target##*/}'"* ]] && named["on $target"]=$denial
done
((${#named[@]})) || named[latest]=$denial

text=
for denial in "${named[@]}"; do
  denial=${denial//\\/\\\\}
  text+="${denial//\"/\\\"}\\n"
done
printf '{"hookSpecificOutput": {"hookEventName": "PostToolBatch", "additionalContext": "%s"}}\n' "$text"
