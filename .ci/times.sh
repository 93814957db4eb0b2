#!/usr/bin/env bash
# Keeps the time of each part of `make ci`.
#
#   times.sh start                   forgets the last run
#   times.sh run TARGET ARGUMENT...  is make's shell: runs bash, and adds its time to the target's
#   times.sh print
set -uo pipefail
log=build/ci-times.txt

case $1 in
  start)
    mkdir -p build && : >"$log" && date +%s >"$log.start"
    ;;
  run)
    TIMEFORMAT="$2 %R %U %S"
    # Only the times go to the log. The command keeps the real stderr, as descriptor 3.
    { time bash "${@:3}" 2>&3 3>&-; } 3>&2 2>>"$log"
    status=$?
    [ $status = 0 ] || echo "$2 FAILED" >>"$log"
    exit $status
    ;;
  print)
    echo "Seconds  Of CPU  Part"
    awk '
      $2 == "FAILED" { failed[$1] = " FAILED" }
      NF == 4 { wall[$1] += $2; cpu[$1] += $3 + $4 }
      END { for (part in wall) printf "%7.0f %7.0f  %s%s\n", wall[part], cpu[part], part, failed[part] }
    ' "$log" | sort -rn
    printf '%7d %7s  %s\n' $(($(date +%s) - $(cat "$log.start"))) "" "in all, two at a time"
    ;;
esac
