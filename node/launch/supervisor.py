"""What runs around a rank on its node. It is POSIX sh, so that the node needs no Python and no Rackward.

From the launcher, on standard input: `export ASSIGNMENTS`, `state JSON`, `go`, `beat UPTIME`, `ping`,
`signal NAME`, `resume`, `probe NUMBER SCRIPT`, `closed`. To the launcher, on standard error behind a mark:
`alive UPTIME`, `woke`, `saved`, `killed`, `exit STATUS`, `told LINE` from `rejoin`, and a probe's output as
`found NUMBER PART`, until a PART is empty. A probe and its output travel in base64.

The command starts at the first `beat`, so never unknown to the launcher. The lease counts from when a beat
was sent, by the node's clock, so one that was held up on its way does not lengthen it. The lease and a
`beat` are in hundredths of a second, as is the file `until`, by which `rejoin` knows the end of the lease.
"""

import math
import shlex
from collections.abc import Mapping, Sequence

MARK = b"\x1e"
LONGEST_MESSAGE = 900  # well within what a pipe or srun passes on in one piece
_KILL_TIME = 0.5


def kill_by_variable(assignment: str, signal: str = "KILL") -> str:
    """By a variable that they inherit, since torchrun's workers leave the command's process group."""
    return f"""for f in $(grep -las "{assignment}" /proc/[0-9]*/environ); do
f=${{f#/proc/}}; kill "-{signal}" "${{f%/environ}}"; done"""


# Its variables have a prefix, since assigning to one that the node exports changes it for the command too.
# The command runs in the foreground: in the background it would start with SIGINT ignored.
# A watchdog that was itself stopped for the lease cannot tell a suspended job from a frozen node that has
# been replaced. So it stops the command, and lets it go on only when the launcher says so.
# It repeats `woke` until then, since the first may go to a launcher that has been taken over.
_SCRIPT = r"""
rw_token=$1 rw_lease=$2 rw_tick=$3 rw_kept=$RACKWARD_KEPT; shift 3; unset RACKWARD_KEPT
exec 4>&2 5<&0 6>&1 2>/dev/null </dev/null >/dev/null
ignore() { trap '' HUP INT QUIT TERM USR1 USR2 PIPE; }
trap : HUP INT QUIT TERM USR1 USR2 PIPE
say() { printf '\036%s %s\n' "$rw_token" "$*" >&4; }
note() { [ -z "$rw_kept" ] || printf '\036%s %s\n' "$rw_token" "$2" >>"$rw_kept/$1"; }
last() { note last "$*"; say "$*"; }
lease() { echo $(($1 + rw_lease)) >"$rw_dir/until"; }
alive() { read -r rw_up rw_rest </proc/uptime; say alive "$rw_up"; }
clock() { read -r rw_up rw_idle </proc/uptime; rw_now=${rw_up%.*}${rw_up#*.}; }
put() { printf '%s\n' "$1" >"$rw_dir/new" && mv "$rw_dir/new" "$rw_dir/state"; }
sweep() { read -r pid <"$rw_dir/pid" && kill "-${1:-KILL}" "-$pid"; SWEEP; }
probe() {
  printf %s "$2" | base64 -d >"$rw_dir/probe$1"
  sh "$rw_dir/probe$1" >"$rw_dir/found$1"; echo "probed $1" >&3
}
found() {
  base64 -w 800 "$rw_dir/found$1" | while read -r part; do say found "$1" "$part"; done
  say found "$1" ""; rm -f "$rw_dir/probe$1" "$rw_dir/found$1"
}
rw_dir=$(mktemp -d 2>&4) && mkfifo "$rw_dir/in" "$rw_dir/progress" 2>&4 || exit 1
exec 3<>"$rw_dir/in" 7<>"$rw_dir/progress"
rw_verb= rw_exports=
while [ "$rw_verb" != beat ]; do
  read -r rw_verb rw_rest <&5 && [ "$rw_verb" != closed ] || { rm -rf "$rw_dir"; exit 1; }
  case $rw_verb in
    export) rw_exports=$rw_rest;;
    state) printf '%s\n' "$rw_rest" >"$rw_dir/state";;
    go) alive;;
  esac
done
rw_heard=$rw_rest; clock; lease "$rw_heard"
[ $((rw_now - rw_heard)) -le "$rw_lease" ] || { rm -rf "$rw_dir"; last killed; last exit 137; exit; }
( ignore; while read -r rw_verb rw_rest; do
    case $rw_verb in
      state) put "$rw_rest";;
      probe) probe "${rw_rest%% *}" "${rw_rest#* }" 5<&- &;;
      *) echo "$rw_verb $rw_rest" >&3;;
    esac
  done; echo closed >&3 ) <&5 4>&- 6>&- &
rw_helpers=$!
( ignore; while sleep "$rw_tick"; do echo tick >&3; done ) 4>&- 5<&- 6>&- &
rw_helpers="$rw_helpers $!"
( ignore; while alive; do (exec sleep "$rw_tick" 4>&-); done ) 5<&- 6>&- &
rw_helpers="$rw_helpers $!"
( ignore; while read -r line; do printf '\036%s told %.80s\n' "$rw_token" "$line" >&4; done ) <&7 5<&- 6>&- &
rw_helpers="$rw_helpers $!"
( ignore; heard=$rw_heard beat=$rw_heard why= stopped=
  while read -r rw_verb rw_rest; do
    ran=$rw_now; clock
    if [ $((rw_now - heard)) -gt "$rw_lease" ]; then
      if [ $((rw_now - ran)) -gt $((rw_lease * 3 / 4)) ]; then sweep STOP; heard=$rw_now stopped=1; say woke &
      else why=${why:-expired}; fi
    fi
    case $rw_verb in
      beat) [ -n "$why" ] || [ "$rw_rest" -le "$beat" ] || {
        beat=$((rw_rest < rw_now ? rw_rest : rw_now)); heard=$((beat > heard ? beat : heard))
        lease "$beat"; };;
      resume) [ $((rw_now - beat)) -gt "$rw_lease" ] || { stopped=; sweep CONT; };;
      tick) [ -z "$stopped" ] || say woke &;;
      ping) alive &;;
      saved) note saved saved; say saved &;;
      probed) found "$rw_rest" &;;
      signal) read -r pid <"$rw_dir/pid" && kill "-$rw_rest" "-$pid";;
      closed) why=${why:-closed};;
    esac
    [ -z "$why" ] || { : >"$rw_dir/$why"; echo 0 >"$rw_dir/until"; sweep; }
    kill -0 $$ || { sweep; rm -rf "$rw_dir"; kill -KILL 0; }
  done ) <&3 5<&- 6>&- &
rw_helpers="$rw_helpers $!"
RACKWARD_STEP=$rw_token RACKWARD_CONTROL=$rw_dir RACKWARD_EXPORTS=$rw_exports setsid sh -c '
  echo $$ >"$RACKWARD_CONTROL/pid"; [ -e "$RACKWARD_CONTROL/closed" ] && exit 137
  [ -z "$RACKWARD_EXPORTS" ] || eval "export $RACKWARD_EXPORTS"; unset RACKWARD_EXPORTS
  exec "$@" 2>&4 4>&-' rackward "$@" >&6 3>&- 5<&- 6>&- 7<&-
status=$?
sweep
kill -KILL $rw_helpers
[ -e "$rw_dir/expired" ] || [ -e "$rw_dir/closed" ] && last killed
rm -rf "$rw_dir"
last exit $status
""".replace("SWEEP", kill_by_variable("RACKWARD_STEP=$rw_token", "${1:-KILL}"))


def dead_after(lease: float) -> float:
    """The seconds from the last beat by which the watchdog has looked, and has killed the command."""
    return lease + _tick(lease) + _KILL_TIME


def _tick(lease: float) -> float:
    """Between two signs of life, and between two looks of the watchdog."""
    return min(lease / 5, 1.0)


def assignments(variables: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def supervised(token: str, lease: float, command: Sequence[str], tick: float | None = None) -> list[str]:
    times = str(math.floor(lease * 100)), f"{tick or _tick(lease):.2f}"
    return ["sh", "-c", _SCRIPT, "rackward", token, *times, *command]


def command_line(words: Sequence[str], variables: Mapping[str, str], folder: str, seat: str = "") -> str:
    """`words` get a session of their own, so that the watchdog outlives the connection's processes."""
    detached = shlex.join(["setsid", "-w", *words])
    # A launcher that is cut off from the log keeps its ranks running on nodes that have gone to others.
    others = kill_by_variable(f"RACKWARD_SEAT={seat}")
    claim = seat and f"{{ {others}; }} 2>/dev/null; export RACKWARD_SEAT={seat}; "
    return f"{claim}cd {shlex.quote(folder)} 2>/dev/null; export {assignments(variables)}; exec {detached}"


def sweep_line(token: str) -> str:
    """Kills what is left of a step, and answers with its token, and `left` if there was any."""
    sweep = kill_by_variable("RACKWARD_STEP=$rw_token")
    return f"rw_token={token}; f=; {{ {sweep}; }} 2>/dev/null; echo $rw_token ${{f:+left}}"
