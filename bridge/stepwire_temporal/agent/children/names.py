"""A child's ids. They follow from its call, so any process can address it with no lookup."""

import re
from hashlib import sha256

# The name ends with the session whose readers may read the child.
_CHILD_SESSION = re.compile(r"stepwire:child:([0-9a-f]{24}):(.+)")


def child_session(parent_session: str, run_id: str, call_id: str) -> str:
    digest = sha256("\n".join((parent_session, run_id, call_id)).encode()).hexdigest()
    return f"stepwire:child:{digest[:24]}:{root_session(parent_session)}"


def root_session(session_name: str) -> str:
    """The conversation that a child, at any depth, works for. Any other session is its own."""
    match = _CHILD_SESSION.fullmatch(session_name)
    return match[2] if match else session_name


def child_run_id(session_name: str) -> str:
    """The id of the child's one run, and of its workflow."""
    return f"child-{session_name.split(':')[2]}"


def supervisor_id(session_name: str) -> str:
    return f"{child_run_id(session_name)}-tether"
