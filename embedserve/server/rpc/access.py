"""Who may connect, and to do what. The gateway and every shard enforce the same `Access`."""

import secrets
from dataclasses import dataclass, field

from embedserve.core.errors import InvalidArgument
from embedserve.server.config import Config
from embedserve.server.rpc.certificates import ServerTls
from embedserve.server.rpc.tokens import Role, Tokens, load_tokens
from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials, Tls


@dataclass(frozen=True)
class Access:
    tls: ServerTls | None = None
    tokens: Tokens = field(default_factory=Tokens)
    insecure: bool = False
    # With this, a follower's gateway writes to its shards. No one else may, whatever their role.
    copy_key: str = field(default_factory=secrets.token_urlsafe, repr=False)

    def check_exposure(self, address: Address) -> None:
        guarded = self.tls and (self.tokens or self.tls.client_ca)
        if not (guarded or self.insecure or address.is_loopback):
            raise InvalidArgument(
                f"listening on {address.host} needs --tls-cert and --tls-key, with tokens or "
                "--tls-client-ca; pass --insecure to do without"
            )


def load_access(config: Config) -> tuple[Access, Credentials]:
    """The rules for this run, and the credentials with which its gateway calls its shards."""
    tls = None
    if config.tls_cert and config.tls_key:
        client_ca = config.tls_client_ca and config.tls_client_ca.absolute()
        tls = ServerTls(config.tls_cert.absolute(), config.tls_key.absolute(), client_ca)
        tls.credentials()  # a bad file is reported now, not by each shard
    elif config.tls_cert or config.tls_key or config.tls_client_ca:
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
    listed = None if config.tokens is None else config.tokens.get_secret_value()
    tokens, own_token = load_tokens(config.tokens_file, listed), secrets.token_urlsafe()
    access = Access(tls, tokens and tokens.plus(own_token, Role.write), config.insecure)
    access.check_exposure(config.listen)
    return access, Credentials(
        token=own_token if tokens else None, tls=tls.toward_shards if tls else None
    )


def toward_primary(config: Config) -> Credentials:
    """The credentials with which a follower calls its primary."""
    assert config.follow
    tls = Tls(
        config.follow_tls_ca,
        config.follow_tls_cert,
        config.follow_tls_key,
        config.follow_server_name,
    )
    token = config.follow_token and config.follow_token.get_secret_value().strip()
    return Credentials(
        config.follow.host, token or None, tls if tls != Tls() else config.follow_tls
    )
