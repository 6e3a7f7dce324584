"""Prints the OpenAPI spec, as kept in openapi/rewardserve.json."""

import json
from unittest.mock import Mock

from rewardserve.api.app import create_app
from rewardserve.config import ServerOptions

if __name__ == "__main__":
    app = create_app(Mock(), ServerOptions())  # No route is called, so the service can be a stand-in.
    print(json.dumps(app.openapi(), indent=2))
