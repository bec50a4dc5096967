"""What the commands share that ask a running job to do something."""

import argparse
from http import HTTPStatus
from typing import Any

from obsrt.base.errors import ObsrtError
from obsrt.base.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    default = f"http://{Settings.host}:{Settings.port}"
    parser.add_argument("url", nargs="?", default=default, help=f"The endpoint ({default}).")
    parser.add_argument("--token-file", metavar="FILE", help="The endpoint's bearer token.")


def post(args: argparse.Namespace, path: str, body: object, what: str, **limits: Any) -> bytes:
    from obsrt.base.client import RefusedError, base_url, request
    from obsrt.hub.serve.access import read_token

    url = base_url(args.url).removesuffix("/metrics")
    token = args.token_file and read_token(args.token_file)
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return request(url + path, body, headers, **limits)
    except RefusedError as error:
        if error.status == HTTPStatus.UNAUTHORIZED:
            raise ObsrtError(f"{error} Give the job's own with --token-file.") from None
        if error.status == HTTPStatus.CONFLICT:
            raise ObsrtError(f"no {what} of {url}. {error.detail}") from None
        raise
