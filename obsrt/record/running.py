"""What is running in this process, for the layers below the session. Only a `Session` sets it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from obsrt.base.config import load_settings
from obsrt.base.settings import Settings
from obsrt.record.ledger import Ledger, nobodys_ledger

if TYPE_CHECKING:
    from obsrt.agent.wiring import Watch
    from obsrt.api.session import Session


@dataclass
class Running:
    session: Session
    ledger: Ledger
    watch: Watch | None = None  # once torch has been imported


now: Running | None = None


def current_session() -> Session | None:
    """The running session, such as the one that `obsrt run` started."""
    running = now
    return running.session if running else None


def current_watch() -> Watch | None:
    running = now
    return running.watch if running else None


def current_ledger() -> Ledger:
    """The session's ledger. With no session, one that counts for nobody."""
    running = now
    return running.ledger if running else nobodys_ledger


def current_settings() -> Settings:
    """The session's settings. With no session, those of the variables and the YAML file."""
    session = current_session()
    return session.settings if session else load_settings({})
