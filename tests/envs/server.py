"""A real MCP server for the tests."""

import os
import subprocess
import sys
import time

from mcp.server import MCPServer

server = MCPServer("tests", log_level="CRITICAL")
notes = []


@server.tool()
def note(text: str) -> str:
    """Keeps a note, and gives all of them."""
    notes.append(text)
    return " ".join(notes)


@server.tool()
def act(what: str) -> str:
    """Does something."""
    if what == "raise":
        raise ValueError("not today")
    if what == "die":
        os._exit(1)
    if what == "leave":
        print("\x1b[2Jfrom the server", file=sys.stderr, flush=True)
        return str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    if what.endswith(".log"):
        with open(what, "a") as log:
            log.write("paid\n")
        time.sleep(600)
    if what == "variables":
        return " ".join(sorted(name for name in os.environ if name.startswith("TEST_")))
    time.sleep(float(what))
    return str(os.getpid())


@server.tool()
async def freeze() -> str:
    """Blocks the whole server."""
    time.sleep(600)
    return ""


if __name__ == "__main__":
    server.run()
