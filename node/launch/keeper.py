"""What lets a supervisor outlive its connection, so that another launcher can attach to it. POSIX sh too.

The supervisor runs detached, on three named pipes that it holds open. So the command gets no SIGPIPE, and
what it writes between two launchers waits in them. A connection only copies to and from those pipes.

A job has a private folder on each node. In it, a file named for an epoch says whose that epoch is, and only
the launcher of the highest may act. `note` is what the next launcher needs to know, `ended` has the job's
status, and `step` names the folder of the newest step.

Beside the supervisor's verbs, a connection takes `note JSON` and `end STATUS`, and says `deposed`.
"""

import math
import shlex
from dataclasses import dataclass
from hashlib import sha256

from rackward.node.launch import supervisor

_LINGER_LEASES = 3  # with no beat, until a step's last words and its folder are given up

_HOME = r"""
rw_home=${TMPDIR:-/tmp}/rackward-$(id -u)-$rw_place
mkdir -m 700 "$rw_home" 2>/dev/null
[ -d "$rw_home" ] && [ -O "$rw_home" ] && [ ! -L "$rw_home" ] ||
  { echo "rackward launch: cannot make a folder of its own at $rw_home" >&2; exit 1; }
say() { printf '\036%s %s\n' "$rw_token" "$*" >&2; }
clock() { read -r rw_up rw_idle </proc/uptime; rw_now=${rw_up%.*}${rw_up#*.}; }
holds() { [ ! -e "$rw_home/$((rw_epoch + 1))" ]; }
claim() {
  rw_n=1; while [ $rw_n -lt "$rw_epoch" ]; do : >>"$rw_home/$rw_n"; rw_n=$((rw_n + 1)); done
  [ -e "$rw_home/$rw_epoch" ] || {
    echo "$rw_me" >"$rw_home/new$$" || exit 1
    ln "$rw_home/new$$" "$rw_home/$rw_epoch" 2>/dev/null; rm -f "$rw_home/new$$"; }
  read -r rw_owner <"$rw_home/$rw_epoch"; [ "$rw_owner" = "$rw_me" ] && holds
}
newest() { rw_step=none; { read -r rw_step <"$rw_home/step"; } 2>/dev/null; rw_kept=$rw_home/$rw_step; }
keep() { printf '%s\n' "$2" >"$rw_home/new$$" && mv "$rw_home/new$$" "$rw_home/$1"; }
end_all() { { SWEEP; } 2>/dev/null; }
end_step() { { true >"$rw_kept/closed"; } 2>/dev/null; end_all "RACKWARD_STEP=$rw_step"; }
""".replace("SWEEP", supervisor.kill_by_variable("$1"))

_KEEP = r"""
rw_token=$1 rw_ticks=$2 rw_tick=$3; shift 3
trap : HUP INT QUIT TERM USR1 USR2 PIPE
( trap '' HUP INT QUIT TERM USR1 USR2 PIPE; left=$rw_ticks before=
  while [ $((left -= 1)) -gt 0 ] && sleep "$rw_tick"; do
    read -r heard <"$RACKWARD_KEPT/heard"; [ "$heard" = "$before" ] || left=$rw_ticks before=$heard
    [ -e "$RACKWARD_KEPT/closed" ] && [ -e "$RACKWARD_KEPT/done" ] && break
  done
  SWEEP; rm -rf "$RACKWARD_KEPT"; kill -KILL 0
) 6<"$RACKWARD_KEPT/out" 4<"$RACKWARD_KEPT/err" </dev/null >/dev/null 2>&1 &
echo $! >"$RACKWARD_KEPT/pid"
"$@"
exec >/dev/null 2>&1
: >"$RACKWARD_KEPT/done"
""".replace("SWEEP", supervisor.kill_by_variable("RACKWARD_STEP=$rw_token"))

# A pipe is opened to write first, since opening it to read would wait for a supervisor that has ended.
_OPEN = """exec 8<>"$rw_kept/out" 9<>"$rw_kept/err" 6<"$rw_kept/out" 4<"$rw_kept/err" 3<>"$rw_kept/in"\n"""

_START = r"""
claim || { say deposed; exit 1; }
newest; [ ! -d "$rw_kept" ] || end_step
rw_kept=$rw_home/$rw_token
mkdir "$rw_kept" && mkfifo "$rw_kept/in" "$rw_kept/out" "$rw_kept/err" && keep step "$rw_token" || exit 1
OPEN
RACKWARD_KEPT=$rw_kept setsid -f "$@" <&3 >&8 2>&9 3>&- 4<&- 6<&- 8>&- 9>&- || exit 1
""".replace("OPEN", _OPEN)

_ATTACH = r"""
claim || { say deposed; exit 1; }
rw_kept=$rw_home/$rw_token
[ -d "$rw_kept" ] || exit 1
OPEN
[ ! -e "$rw_kept/saved" ] || say saved
[ ! -e "$rw_kept/last" ] || cat "$rw_kept/last" >&2
""".replace("OPEN", _OPEN)

# It exits at its own `kill`, since `setsid -w` complains of a child that a signal has ended.
_COPY = r"""
exec 8>&- 9>&-
trap 'exit 1' TERM
rw_copies=RACKWARD_COPIES=$rw_token
env "$rw_copies" cat <&6 3>&- 4<&- &
( { env "$rw_copies" cat <&4 >&5; } 5>&2 2>/dev/null; holds || say deposed
  holds && grep -qs ' exit ' "$rw_kept/last" || kill $$ 2>/dev/null ) 3>&- 6<&- &
exec 4<&- 6<&-
while read -r rw_verb rw_rest; do
  holds || { say deposed; exit 1; }
  case $rw_verb in
    note) keep note "$rw_rest"; continue;;
    end) keep ended "$rw_epoch $rw_rest"; continue;;
    beat) clock; echo "$rw_now" >"$rw_kept/heard"; [ ! -e "$rw_kept/alone" ] || rm -f "$rw_kept/alone";;
    state) rm -f "$rw_kept/saved";;
    closed) true >"$rw_kept/closed";;
  esac 2>/dev/null
  [ -e "$rw_kept/done" ] || [ ! -d "$rw_kept" ] || printf '%s %s\n' "$rw_verb" "$rw_rest" >&3
done
if holds && [ -d "$rw_kept" ] && [ ! -e "$rw_kept/closed" ]; then
  : >"$rw_kept/alone"; end_all "$rw_copies"
fi
wait
"""

# A step's folder can outlast its processes, as through a reboot.
_STANDING = r"""
is_kept() { read -r rw_pid <"$rw_kept/pid" && grep -qas "RACKWARD_KEPT=$rw_kept" "/proc/$rw_pid/environ"; }
standing() {
  newest; clock; rw_heard=$rw_now
  if [ ! -e "$rw_kept/heard" ] || [ -e "$rw_kept/closed" ] || ! is_kept; then rw_is=none
  elif [ -e "$rw_kept/alone" ]; then rw_is=alone
  elif { read -r rw_heard <"$rw_kept/heard"; [ $((rw_now - ${rw_heard:-$rw_now})) -gt "$rw_quiet" ]; }; then
    rw_is=alone
  else rw_is=led; fi
  [ $rw_is != alone ] || [ ! -e "$rw_kept/done" ] || rw_is=done
}
"""

_WAIT = """
standing; while [ $rw_is = led ] && [ $((rw_ticks -= 1)) -gt 0 ]; do sleep "$rw_tick"; standing; done
"""

_CLAIM = """
claim || { echo "$rw_me deposed"; exit; }
standing
if [ $rw_is != none ]; then end_all "RACKWARD_COPIES=$rw_step"; elif [ -d "$rw_kept" ]; then end_step; fi
"""

_SWEEP = """
claim || { echo "$rw_me deposed"; exit; }
rw_step=$rw_token rw_kept=$rw_home/$rw_token f=; end_step; echo $rw_token ${f:+left}
"""

_ANSWER = r"""
rw_n=0; while [ -e "$rw_home/$((rw_n + 1))" ]; do rw_n=$((rw_n + 1)); done
rw_ended='0 0' rw_note=null
{ read -r rw_ended <"$rw_home/ended"; read -r rw_note <"$rw_home/note"; } 2>/dev/null
printf '%s %s %s %s %s %s\n' "$rw_me" "$rw_is" "$rw_step" "$rw_n" "$rw_ended" "$rw_note"
"""


@dataclass
class Keeper:
    """The shell lines of one launcher for the nodes of one job."""

    key: str  # the same for all launchers that may take the job over
    launcher: str
    lease: float
    epoch: int = 0

    @property
    def tick(self) -> float:
        """Shorter than with no successor, who needs a part of the lease."""
        return min(self.lease / 10, 1.0)

    @property
    def quiet(self) -> float:
        """A launcher that no node has heard for this long is taken over."""
        return self.lease / 3

    def start(self, node: str, token: str, supervised: list[str]) -> list[str]:
        ticks = str(math.ceil(_LINGER_LEASES * self.lease / self.tick))
        kept = ["sh", "-c", _KEEP, "rackward", token, ticks, f"{self.tick:.2f}", *supervised]
        return ["sh", "-c", self._script(node, _START + _COPY, token), "rackward", *kept]

    def attach(self, node: str, token: str) -> str:
        return self._line(node, _ATTACH + _COPY, token)

    def look(self, node: str, seconds: float = 0) -> str:
        """It answers after `seconds`, or as soon as the node's step has no launcher."""
        return self._line(node, f"rw_ticks={math.ceil(seconds / self.tick)}{_STANDING}{_WAIT}{_ANSWER}")

    def claim(self, node: str) -> str:
        """From then on, no earlier launcher hears the node or acts on it."""
        return self._line(node, _STANDING + _CLAIM + _ANSWER)

    def vote(self, node: str) -> str:
        return self._line(node, 'if claim; then echo "$rw_me holds"; else echo "$rw_me deposed"; fi')

    def sweep(self, node: str, token: str) -> str:
        """As `supervisor.sweep_line`."""
        return f"rw_token={token}; {self._line(node, _SWEEP, token)}"

    def _line(self, node: str, script: str, token: str = "") -> str:
        return f"exec sh -c {shlex.quote(self._script(node, script, token))}"

    def _script(self, node: str, script: str, token: str) -> str:
        place = sha256(f"{self.key} {node}".encode()).hexdigest()[:24]  # nodes may share a temporary folder
        who = f"rw_place={place} rw_me={self.launcher} rw_epoch={self.epoch} rw_token={token}"
        return f"{who} rw_tick={self.tick:.2f} rw_quiet={round(self.quiet * 100)}{_HOME}{script}"
