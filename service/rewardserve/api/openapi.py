"""Prints the OpenAPI spec, as kept in openapi/rewardserve.json."""

import json
from unittest.mock import Mock

from rewardserve.api.app import create_app
from rewardserve.config import ServerOptions

if __name__ == "__main__":
    print(json.dumps(create_app(Mock(), ServerOptions()).openapi(), indent=2))  # No route is called.
