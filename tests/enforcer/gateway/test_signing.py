"""Signatures, against those that botocore makes for the same calls."""

from urllib.parse import urlsplit

import botocore.session
import pytest
from botocore import auth
from botocore.config import Config
from botocore.endpoint_provider import EndpointProvider
from botocore.exceptions import EndpointResolutionError

from enforcer.gateway.credentials import Outgoing
from enforcer.gateway.signing import Profile, scope_of
from enforcer.http.refusals import Blocked
from enforcer.http.targets import Origin, canonical
from tests.helpers.seeds import ROUNDS

SESSION = botocore.session.Session()
ODD = "a b+c/é=*~:@,"


class Caught(Exception):
    """It stops a request before it is sent."""


def as_botocore_signs(service, call, **arguments):
    def catch(request, **_):
        raise Caught(request)

    config = Config(s3={"addressing_style": "path"})
    keys = {"aws_access_key_id": "AKID", "aws_secret_access_key": "secret"}
    client = SESSION.create_client(service, "eu-west-1", config=config, **keys)
    client.meta.events.register("before-send", catch)
    with pytest.raises(Caught) as caught:
        getattr(client, call)(**arguments)
    return caught.value.args[0]


@pytest.fixture
def signed(write, monkeypatch):
    keys = write("keys", "[a]\naws_access_key_id = AKID\naws_secret_access_key = secret\n")
    profile, now = (
        Profile("a", {"AWS_SHARED_CREDENTIALS_FILE": str(keys), "AWS_CONFIG_FILE": "/none"}),
        auth.get_current_datetime(),
    )
    monkeypatch.setattr(auth, "get_current_datetime", lambda: now)

    def sign(host, target, *headers):
        request = Outgoing("GET", Origin(host, 443), *canonical(target.encode()), [(b"Host", host.encode()), *headers])
        profile.sign(request, auth.EMPTY_SHA256_HASH)
        return request.path + request.query.decode(), request.remove(b"authorization")

    return sign


def test_a_target_that_is_spelt_by_hand_is_signed_and_sent_as_botocore_would(signed):
    theirs = as_botocore_signs("s3", "get_object", Bucket="bucket", Key=ODD, VersionId=ODD)
    url = urlsplit(theirs.url)
    kept = [(b"x-amz-checksum-mode", mode) for mode in [theirs.headers.get("x-amz-checksum-mode")] if mode]
    expected = f"{url.path}?{url.query}", [theirs.headers["Authorization"]]
    by_hand = "/bucket/a%20b+c/é=*%7e:@,?versionId=a+b%2bc/é=*%7E:@,"
    for target in (expected[0], by_hand, f"{by_hand}&X-Amz-Signature=0&X-Amz-Date=0"):
        assert signed(url.hostname, target, *kept, (b"Date", b"long ago")) == expected


def test_each_host_is_signed_for_as_botocore_would_or_not_at_all():
    loader, compared = SESSION.get_component("data_loader"), 0
    names = ["sesv2", "bedrock-agent", "chime-sdk-voice", "appconfigdata", "marketplace-agreement", "sts", "ecr"]
    for name in names if ROUNDS == 1 else SESSION.get_available_services():
        rules = EndpointProvider(loader.load_service_model(name, "endpoint-rule-set-1"), loader.load_data("partitions"))
        for is_fips in {False, name != "importexport"}:  # Its FIPS hosts name one region, and sign for another.
            try:
                endpoint = rules.resolve_endpoint(Region="us-west-2", UseFIPS=is_fips)
                scope = scope_of(urlsplit(endpoint.url).hostname)
            except (EndpointResolutionError, Blocked):
                continue
            scheme, usual = (
                endpoint.properties.get("authSchemes", [{}])[-1],
                SESSION.get_service_model(name).signing_name,
            )
            assert scope == (scheme.get("signingName", usual), scheme.get("signingRegion", "us-west-2")), endpoint.url
            compared += 1
    assert compared >= 12
    assert scope_of("s3-eu-west-1.amazonaws.com") == ("s3", "eu-west-1")
