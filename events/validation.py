"""The words for the site's test of a node."""

from typing import Literal

# proving: a node that is coming back. spare: an idle spare, now and then. asked: by `node test`.
# rack: nodes of one rack together, after maintenance. control: in service, to try the test itself.
Occasion = Literal["proving", "spare", "asked", "rack", "control"]
# inconclusive: it did not run, or tested nothing, so it proves nothing and blames nobody.
Result = Literal["passed", "failed", "inconclusive"]
