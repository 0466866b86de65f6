"""One model call, as UI chunks. Knows nothing of Temporal, and loads litellm only when asked."""

from stepwire_temporal.models.errors import ModelError
from stepwire_temporal.models.loading import preload, warm_up
from stepwire_temporal.models.stream import stream_reply
from stepwire_temporal.models.tool_calls import ToolSpec

__all__ = ["ModelError", "ToolSpec", "preload", "stream_reply", "warm_up"]
