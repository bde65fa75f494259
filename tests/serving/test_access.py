import logging
from dataclasses import replace

import grpc
import pytest

import moe_cluster
from moe_cluster import ConfigError, Tls
from moe_cluster.cli.main import parse
from moe_cluster.cli.serve import config_from
from moe_cluster.service.certificate import authority_file, own_certificate
from moe_cluster.service.checks import access_from
from moe_cluster.serving.frontend.access import Access
from moe_cluster.serving.frontend.server import Ports
from moe_cluster.transport.credentials import read_tokens
from moe_cluster.wire import moe_pb2 as pb
from tests.serving.certificates import Authority
from tests.serving.conftest import rows
from tests.serving.test_faults import health

OLD, NEW, ADMIN = "old-0123456789abcdef", "new-0123456789abcdef", "admin-0123456789abcdef"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "ours")


def test_only_a_known_token_is_served_and_none_reaches_a_log(make_front, call, caplog):
    caplog.set_level(logging.DEBUG)
    front = make_front(access=Access((OLD, NEW), (ADMIN,)))
    for token, words in ((None, "needs a token"), (OLD[:-1], "token is wrong"), (OLD + "0", "token is wrong")):
        with pytest.raises(moe_cluster.UnauthenticatedError, match=words) as caught:
            call(front.address, token=token, timeout=20)(1, rows(1))
        assert "0123456789" not in str(caught.value)
    assert front.replica.steps == []
    assert [len(call(front.address, token=token)(1, rows(1))) for token in (OLD, NEW, ADMIN)] == [1, 1, 1]
    assert "0123456789" not in caplog.text + repr(Access((OLD,), (ADMIN,))) + str(front.run(front.server.status()))


def test_every_call_in_the_schema_is_guarded_and_health_is_open(make_front):
    front = make_front(access=Access((NEW,)))
    service = pb.DESCRIPTOR.services_by_name["MoeCluster"]
    with grpc.insecure_channel(front.address) as channel:
        for method in service.methods:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/{service.full_name}/{method.name}")(b"", timeout=20)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED, method.name
    assert len(health(front.address)) == 4


@pytest.mark.parametrize(
    ("access", "token", "refusal"),
    [
        (Access(), None, None),
        (Access((NEW,), (ADMIN,)), ADMIN, None),
        (Access((NEW,), (ADMIN,)), NEW, "needs the admin token$"),
        (Access((), (ADMIN,)), None, "needs the admin token$"),
        (Access((NEW,)), NEW, "started without one"),
    ],
)
def test_who_may_make_an_admin_call(make_front, access, token, refusal):
    with moe_cluster.Client(make_front(access=access).address, token=token) as client:
        assert len(client.forward(1, rows(1))) == 1
        if refusal:
            with pytest.raises(moe_cluster.PermissionDeniedError, match=refusal):
                client.profile(1)
        else:
            traces = [{"replica": 0, "rank": 0, "zip": b"rank 0"}]
            assert client.profile(1, max_seconds=0.01) == {"steps": 0, "traces": traces}


def test_tls_with_a_token_and_plaintext_health_beside_it(make_front, authority, call, tmp_path):
    front = make_front(ports=Ports(health_port=0), access=Access((NEW,), tls=authority.issue("moe.test")))
    trusting = Tls(authority.file, server_name="moe.test")
    assert len(call(front.address, token=NEW, tls=trusting)(1, rows(2))) == 2
    for tls in (None, Tls(authority.file), replace(trusting, ca=Authority(tmp_path / "other").file)):
        with pytest.raises(moe_cluster.UnavailableError):
            call(front.address, token=NEW, tls=tls, retries=False)(1, rows(2))
    assert len(health(front.server.health_address)) == 4


def test_mutual_tls_serves_only_its_own_authoritys_clients(make_front, authority, tmp_path):
    front = make_front(access=Access(tls=authority.issue("127.0.0.1", trusts=authority)))
    with front.connect(tls=authority.issue("engine", trusts=authority)) as client:
        assert len(client.forward(1, rows(2))) == 2
        with pytest.raises(moe_cluster.PermissionDeniedError):
            client.profile(1)
    for tls in (Tls(authority.file), Authority(tmp_path / "other").issue("engine", trusts=authority)):
        with (
            front.connect(tls=tls, retries=False) as client,
            pytest.raises(moe_cluster.UnavailableError),
        ):
            client.forward(1, rows(2))


def test_wrong_tls_files_are_named(authority, tmp_path):
    one, two = authority.issue("one"), authority.issue("two")
    for tls, cause in (
        (replace(one, key=two.key), "its own key"),
        (replace(one, key=None), "give both"),
        (Tls(one.key), "one.key: expected certificates"),
        (Tls(tmp_path / "absent"), "absent: No such file"),
    ):
        with pytest.raises(ConfigError, match=cause):
            moe_cluster.Client("localhost:1", tls=tls)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_file_as_editors_save_it(tmp_path, encoding):
    (file := tmp_path / "token").write_text(f" {NEW} \n\n{OLD}", encoding, newline="\r\n")
    assert read_tokens(file) == (NEW, OLD)


@pytest.mark.parametrize("text", ["", "\n", "secret", "secret secret secret", "secret-ünïcödé-0123456789"])
def test_a_bad_token_is_refused_without_being_quoted(tmp_path, text):
    (file := tmp_path / "file").write_text(text)
    with pytest.raises(ConfigError) as caught:
        read_tokens(file)
    assert "secret" not in str(caught.value).removeprefix(str(file))


def test_listening_beyond_loopback_needs_a_token_or_mutual_tls_or_a_waiver(authority, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def access(*flags):
        return access_from(config_from(parse(["serve", "model", "--listen", "0.0.0.0", *map(str, flags)])))

    tls = authority.issue("moe.test")
    one_way = "--tls-cert", tls.cert, "--tls-key", tls.key
    for flags in ((), one_way):
        with pytest.raises(ConfigError, match="add --insecure"):
            access(*flags)
    assert access(*one_way, "--tls-client-ca", authority.file).knows_its_clients
    assert access("--insecure") == Access()
    monkeypatch.setenv("MOE_CLUSTER_TOKEN", NEW)
    assert access().tokens == (NEW,) and access().encrypts_rows
    assert access("--insecure") == Access((NEW,))
    assert access("--plaintext-rows").tls and not access("--plaintext-rows").encrypts_rows
    monkeypatch.setenv("MOE_CLUSTER_TOKEN", "")
    with pytest.raises(ConfigError, match="MOE_CLUSTER_TOKEN: holds no token"):
        access("--insecure")


def test_clients_that_trust_a_services_own_authority_trust_it_after_a_restart(make_front, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    own_certificate("0.0.0.0")
    other = authority_file().read_text()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    own_certificate("0.0.0.0")
    (both := tmp_path / "both.pem").write_text(other + authority_file().read_text())

    front = make_front(access=Access(tls=own_certificate("0.0.0.0")))
    for name in (None, "moe-cluster"):
        assert len(front.connect(tls=Tls(both, server_name=name)).forward(1, rows(2))) == 2
    with pytest.raises(moe_cluster.UnavailableError):
        front.connect(tls=Tls(tmp_path / "other/moe-cluster/tls/ca.pem"), retries=False).describe()
    keys = [file for file in authority_file().parent.iterdir() if "PRIVATE KEY" in file.read_text()]
    assert [file.stat().st_mode & 0o777 for file in keys] == [0o600] * 2


def test_a_certificate_that_cannot_be_kept_is_an_error_with_a_remedy(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(ConfigError, match=r"cannot keep its certificate .* set XDG_STATE_HOME"):
        own_certificate("0.0.0.0")
