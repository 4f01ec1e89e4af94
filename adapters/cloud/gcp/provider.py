"""The instances in one zone of a project that carry the configured labels."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlsplit
from uuid import uuid4

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.cloud.gcp.api import Api, ApiError, is_done, raise_if_failed
from rackward.adapters.cloud.gcp.instance import FIELDS, read_instance
from rackward.adapters.cloud.provider import TAG_PREFIX, CloudOptions, Instance, RemedyCall
from rackward.events.settings import about

_MAX_LABELS = 64
_LABEL_TRIES = 5
_LABEL_PATIENCE = 60.0
_MEND_PATIENCE = 5.0  # enough to hear of a refusal. A host's report takes ten minutes or more to finish.


class Options(CloudOptions, frozen=True, kw_only=True):
    project: Annotated[str, about("The project's ID.")]
    zone: Annotated[str, about("One zone, such as `us-central1-a`.")]
    labels: Annotated[
        Mapping[str, str], about("Required. An instance of the fleet has all these labels.")
    ] = {}
    endpoint: Annotated[str | None, about("Another address of the API, as `https://HOST[:PORT]`.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[a-z0-9][a-z0-9.:-]*", self.project):
            raise ValueError("`project` must be a project's ID, such as my-project")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", self.zone):
            raise ValueError("`zone` must be one zone's name, such as us-central1-a")
        if not self.labels:
            raise ValueError(
                "`labels` is missing or empty, which would take every instance in the zone. "
                'Name the fleet, as in labels = { fleet = "gb200" }'
            )
        for key, value in self.labels.items():
            if key.startswith(TAG_PREFIX):
                raise ValueError(f"`labels` cannot use {key!r}: Rackward sets those that start {TAG_PREFIX}")
            if not (key[:1].isalpha() and _is_label_text(key) and _is_label_text(value)):
                raise ValueError(
                    f"`labels` has {key!r} = {value!r}. Each takes up to 63 lower-case letters, digits, "
                    "_ and -, and a key starts with a letter"
                )
        if self.endpoint is not None and not _is_endpoint(self.endpoint):
            raise ValueError("`endpoint` must be https://HOST[:PORT], with no path; http:// is for loopback")


def _is_label_text(text: str) -> bool:
    return bool(re.fullmatch(r"[\w-]{0,63}", text)) and text == text.lower()


def _is_endpoint(text: str) -> bool:
    """Every request carries a token, which must not cross a network in the clear."""
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?", text):
        return False
    url = urlsplit(text)
    return url.scheme == "https" or url.hostname in ("localhost", "127.0.0.1", "::1")


class Gcp:
    def __init__(self, options: Options) -> None:
        self.api = Api(options.project, options.zone, options.endpoint)
        self._labels = options.labels

    def instances(self) -> list[Instance]:
        matching = " ".join(f'(labels.{key} = "{value}")' for key, value in self._labels.items())
        listed = self.api.listing(matching, FIELDS)
        return list({found.name: read_instance(found) for found in listed if self._is_ours(found)}.values())

    def tag(self, name: str, changes: Mapping[str, str | None]) -> None:
        for _ in range(_LABEL_TRIES):
            try:
                self._relabel(name, changes)
                return
            except ApiError as error:
                if error.status == 404 and all(value is None for value in changes.values()):
                    return  # the labels went with the instance
                if error.status != 412:  # the fingerprint is stale
                    raise
        raise RefusedError(f"The labels of {name} changed under each of {_LABEL_TRIES} tries to set them.")

    def mend(self, name: str, how: RemedyCall, why: str) -> None:
        self._member(name)
        request: dict[str, Any] = {"instance": name, "request_id": str(uuid4())}
        if how == "report":
            request["instances_report_host_as_faulty_request_resource"] = {
                "disruption_schedule": "IMMEDIATE",
                "fault_reasons": [{"behavior": "BEHAVIOR_UNSPECIFIED", "description": why}],
            }
        method = {"reboot": "reset_unary", "report": "report_host_as_faulty_unary"}[how]
        try:
            operation = self.api.call(method, repeatable=False, **request)
        except ApiError as error:
            if error.unsure:
                raise RefusedError(f"The {how} of {name} may have taken effect. {error}") from None
            raise
        with suppress(ApiError):  # it was accepted, whether or not its progress can be read
            operation = self.api.finish(operation, _MEND_PATIENCE)
        raise_if_failed(operation, f"{how} {name}")

    def _relabel(self, name: str, changes: Mapping[str, str | None]) -> None:
        """The call replaces all labels, so it carries the others, and the fingerprint they were read with."""
        found = self._member(name)
        before = dict(found.labels)
        labels = {key: value for key, value in {**before, **changes}.items() if value is not None}
        if labels == before:
            return
        if len(labels) > _MAX_LABELS:
            raise RefusedError(
                f"{name} would have {len(labels)} labels, of at most {_MAX_LABELS}. Remove some."
            )
        body = {"labels": labels, "label_fingerprint": found.label_fingerprint}
        started = self.api.call(
            "set_labels_unary",
            instance=name,
            request_id=str(uuid4()),
            instances_set_labels_request_resource=body,
        )
        operation = self.api.finish(started, _LABEL_PATIENCE)
        if not is_done(operation):
            raise RefusedError(f"Google Cloud did not label {name} within {_LABEL_PATIENCE:.0f} s.")
        raise_if_failed(operation, f"label {name}")

    def _member(self, name: str) -> Any:
        """Read afresh before each write, since an instance's name can pass to one outside the fleet."""
        found = self.api.call("get", fields="name,labels,labelFingerprint", instance=name)
        if not self._is_ours(found):
            raise RefusedError(f"{name} lacks the configured `labels`, so Rackward leaves it alone.")
        return found

    def _is_ours(self, found: Any) -> bool:
        return self._labels.items() <= dict(found.labels).items()
