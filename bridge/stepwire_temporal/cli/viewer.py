"""A client session that shows its fold, for views that go deeper than messages."""

from stepwire.fold.conversation import Conversation
from stepwire.sessions.client.session import ClientSession


class Viewer(ClientSession):
    @property
    def conversation(self) -> Conversation:
        return self._conversation
