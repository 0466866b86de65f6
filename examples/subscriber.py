"""Sends a message and prints the reply as it streams.

python examples/subscriber.py http://127.0.0.1:8000 my-session "Hello"
"""

import asyncio
import re
import sys

from stepwire import ClientSession

# A model's text must not be able to drive the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


async def main(gateway: str, session_name: str, message: str) -> None:
    async with ClientSession(session_name, gateway=gateway) as session:
        updates = session.updates()
        run_id = await session.send(message)
        async for update in updates:
            if update.run is None or update.run.id != run_id:
                continue
            if update.withdrawn:
                print("\n[that attempt failed; trying again]")
            print(CONTROL_CHARACTERS.sub("", update.text), end="", flush=True)
            if update.status not in (None, "active"):
                print(f"\n[{update.status}]")
                return


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
