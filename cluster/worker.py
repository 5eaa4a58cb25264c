"""Starts a Python worker for a TaskManager, as Beam's `boot` program does in its containers."""

import argparse
import gc
import os
import sys
from typing import Any

_UNUSED: Any = dict.fromkeys(["pandas", "boto3"])
"""Beam imports them where it finds them. The tests start hundreds of workers, and no job needs them."""


def main() -> None:
    sys.modules.update(_UNUSED)
    gc.disable()
    import grpc
    from apache_beam.portability.api import beam_provision_api_pb2, beam_provision_api_pb2_grpc
    from apache_beam.runners.worker import sdk_worker_main
    from google.protobuf import json_format, text_format

    gc.enable()
    for name in _UNUSED:  # pyarrow would take the placeholder for pandas itself
        del sys.modules[name]
    parser = argparse.ArgumentParser()
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    args, _ = parser.parse_known_args()
    with grpc.insecure_channel(args.provision_endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        info = service.GetProvisionInfo(request, metadata=[("worker_id", args.id)]).info
    os.environ.update(
        WORKER_ID=args.id,
        PIPELINE_OPTIONS=json_format.MessageToJson(info.pipeline_options),
        LOGGING_API_SERVICE_DESCRIPTOR=text_format.MessageToString(info.logging_endpoint),
        CONTROL_API_SERVICE_DESCRIPTOR=text_format.MessageToString(info.control_endpoint),
        RUNNER_CAPABILITIES=" ".join(info.runner_capabilities),
    )
    sdk_worker_main.main(sys.argv)


if __name__ == "__main__":
    main()
