"""AWS Signature Version 4, with the static keys of a profile. They are read for each request, and can be rotated."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.configloader import raw_config_parse
from botocore.credentials import Credentials as Keys
from botocore.exceptions import BotoCoreError, ConfigNotFound

from enforcer.gateway.credentials import BLOCKED, Outgoing
from enforcer.http.refusals import Blocked

_DIGEST = b"x-amz-content-sha256"
_REPLACED = (b"authorization", b"date", b"x-amz-date", b"x-amz-security-token", b"x-amz-signature", _DIGEST)
_PRESIGNING = re.compile("X-Amz-(Algorithm|Credential|Date|Expires|SignedHeaders|Security-Token|Signature)")
_UNSIGNED = (b"UNSIGNED-PAYLOAD", b"STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_REGION = r"[a-z]{2,}(?:-[a-z]+)+-[0-9]+"
_HOST = re.compile(
    rf"(?:(?P<service>[a-z0-9-]+?)(?:-fips)?|[a-z0-9-]+\.(?P<api>execute-api)(?=\.{_REGION}))"
    rf"(?:(?:\.|(?<=^s3)-)(?P<region>{_REGION}))?\.(?:amazonaws\.com|api\.aws)"
)
# The first labels of the hosts that are not signed for under their own names.
_SIGNED_AS = {
    r"(account-access|agent-registry|credentialbroker|bedrock-agentcore|s3)-(?:runtime|control)": r"\1",
    r"(appconfig|appstream|cloudhsm|cloudsearch|events|forecast|ivs)(?:data|v?2|domain|query|realtime)": r"\1",
    r"(bedrock)(?:-agent|-data-automation)?(?:-runtime)?": r"\1",
    r"(cassandra|cloudwatch|iam|partnercentral|personalize|servicecatalog)-"
    r"(?:streams|omni|toolbox|analytics|events|runtime|appregistry)": r"\1",
    r".*-(chime|lex|signer)": r"\1",
    r".*-marketplace": "aws-marketplace",
    "contact-lens": "connect",
    "elb-proxy": "elasticloadbalancing",
    "email|mail-manager": "ses",
    "importexport": "IngestionService",
    "memory-db": "memorydb",
    "migrationhub-config": "mgh",
    "oidc": "sso-oauth",
    "pinpoint": "mobiletargeting",
}


def scope_of(host: str) -> tuple[str, str]:
    """The service and the region."""
    if not (scope := _HOST.fullmatch(host)):
        raise Blocked(f"{BLOCKED}: the service and the region to sign for cannot be told from this host's name")
    label = scope["api"] or scope["service"]
    names = (found.expand(name) for labels, name in _SIGNED_AS.items() if (found := re.fullmatch(labels, label)))
    return next(names, label), scope["region"] or "us-east-1"


def unsigned_payload(request: Outgoing) -> str | None:
    """The client's word for a body that the signature does not cover, if it gave one."""
    return next(
        (value.decode() for name, value in request.headers if name.lower() == _DIGEST and value in _UNSIGNED), None
    )


def _escaped(query: bytes) -> str:
    """With only the escapes that SigV4 prescribes, since botocore signs a query as it finds it.

    AWS takes one signature, so one that is in the query is left out.
    """
    pairs = (pair.replace(b"+", b" ").split(b"=", 1) for pair in query[1:].split(b"&") if pair)
    escaped = ([quote(unquote_to_bytes(part), safe="") for part in pair] for pair in pairs)
    kept = "&".join("=".join(pair) for pair in escaped if not _PRESIGNING.fullmatch(pair[0]))
    return kept and f"?{kept}"


class Profile:
    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self._name = name
        self._places = (
            (environment.get("AWS_CONFIG_FILE") or "~/.aws/config", name if name == "default" else f"profile {name}"),
            (environment.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name),
        )
        self.secrets: list[str] = []
        """Those that were last read."""
        self._keys()

    def _keys(self) -> Any:
        values: dict[str, Any] = {}
        for file, section in self._places:
            try:
                values |= raw_config_parse(os.path.expanduser(file), parse_subsections=False).get(section, {})
            except ConfigNotFound:
                pass
            except BotoCoreError:
                raise Blocked(f"{BLOCKED}: {file} cannot be parsed") from None
        keys = [values.get(f"aws_{part}") for part in ("access_key_id", "secret_access_key", "session_token")]
        if not all(keys[:2]) or {"credential_process", "role_arn"} & values.keys():
            raise Blocked(f"{BLOCKED}: the AWS profile `{self._name}` must hold static keys, and no process or role")
        if not all(key.isascii() and key.isprintable() for key in keys if key):
            raise Blocked(f"{BLOCKED}: a key of the AWS profile `{self._name}` is not printable ASCII")
        self.secrets = [key for key in keys[1:] if key]
        return Keys(*keys)

    def sign(self, request: Outgoing, digest: str) -> None:
        """`digest` is the body's SHA-256, or a word for its being unsigned."""
        service, region = scope_of(request.origin.host)
        if any(name.lower() == _DIGEST and value.startswith(b"STREAMING-AWS4") for name, value in request.headers):
            raise Blocked(f"{BLOCKED}: a body whose chunks are signed one by one cannot be signed again")
        for name in _REPLACED:
            request.remove(name)
        # S3 signs a path that is escaped once. The others escape it again, whatever it has.
        path, query = quote(request.path, safe="/%") if service == "s3" else request.path, _escaped(request.query)
        signed = AWSRequest(request.method, f"https://{request.origin.host_and_port(443)}{path}{query}")
        try:
            for name, value in request.headers:
                signed.headers[name.decode()] = value.decode()
        except UnicodeDecodeError:
            raise Blocked(f"{BLOCKED}: a header that is not UTF-8 cannot be signed") from None
        signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(self._keys(), service, region)
        signer.payload = lambda _: digest
        signed.headers[_DIGEST.decode()] = digest
        signer.add_auth(signed)
        request.path, request.query = path, query.encode()
        request.headers = [(name.encode(), value.encode()) for name, value in signed.headers.items()]
