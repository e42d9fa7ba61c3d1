"""A mock token issuer on loopback, and a request to join that is written from the manual."""

import base64
import contextlib
import itertools
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import httpx
import jwt
import nkeys
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from capneg_ops.admin import nats_auth
from capneg_schemas.signing import PrivateKey

SUBJECT = "system:serviceaccount:team-a:planner"

_NEW_KEY = {
    "RS": lambda: rsa.generate_private_key(65537, 2048),
    "PS": lambda: rsa.generate_private_key(65537, 2048),
    "ES": lambda: ec.generate_private_key(ec.SECP256R1()),
    "Ed": ed25519.Ed25519PrivateKey.generate,
}
_serial = itertools.count()


class Issuer:
    """`requests` has the path of each that it got. With `bearer`, it asks for that token."""

    def __init__(self, url, algorithm="ES256", use="sig"):
        self.url, self.jwks_url = url, f"{url}/keys"
        self.algorithm, self.use = algorithm, use
        self.keys, self.requests = {}, []
        self.is_down, self.bearer, self.delay = False, None, 0
        self.rotate()

    def rotate(self, *, withdraw=False):
        """Sign with a new key from now on."""
        self.kid, self.key = f"key-{next(_serial)}", _NEW_KEY[self.algorithm[:2]]()
        self.keys = ({} if withdraw else self.keys) | {self.kid: self.key}

    @property
    def jwks(self):
        to_jwk = jwt.get_algorithm_by_name(self.algorithm).to_jwk
        return {
            "keys": [
                to_jwk(key.public_key(), as_dict=True)
                | {"kid": kid}
                | ({"use": self.use} if self.use else {})
                for kid, key in self.keys.items()
            ]
        }

    def token(self, seconds=600, headers=None, **claims):
        """A claim that is None is left out."""
        now = int(time.time())
        usual = {"iss": self.url, "aud": ["capneg"], "sub": SUBJECT, "exp": now + seconds}
        usual["iat"] = now
        stated = {key: value for key, value in (usual | claims).items() if value is not None}
        return jwt.encode(stated, self.key, self.algorithm, {"kid": self.kid} | (headers or {}))

    def write_token(self, path, **claims):
        """In one step, as a kubelet does."""
        path.with_suffix(".new").write_text(self.token(**claims) + "\n")
        return path.with_suffix(".new").replace(path)

    def trusted_by(self, stack, *flags, agent="planner", subject=f"{SUBJECT}*", **options):
        """Returns the name of a new entry, which is also that of its new agent."""
        name = f"{agent}-joined-{next(_serial)}"
        stack.command(
            *("trust", "add", name, "--issuer", self.url, "--audience", "capneg"),
            *("--subject", subject, "--agent", name, *flags),
            **options,
        )
        return name


@contextlib.contextmanager
def running_issuer(algorithm="ES256", use="sig", tls=None):
    """`tls` is the files of a certificate for 127.0.0.1 and of its key."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            issuer.requests.append(self.path)
            time.sleep(issuer.delay)
            found = {"issuer": issuer.url, "jwks_uri": issuer.jwks_url}
            found |= {
                f"{each}_endpoint": f"{issuer.url}/{each}" for each in ("authorization", "token")
            }
            found |= {"response_types_supported": ["code"]}
            body = json.dumps(issuer.jwks if self.path.endswith("/keys") else found).encode()
            is_let_in = self.headers["authorization"] == (
                issuer.bearer and f"Bearer {issuer.bearer}"
            )
            self.send_response(503 if issuer.is_down else 200 if is_let_in else 401)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            """The client-credentials grant, for any client. RFC 8707's resource is the audience."""
            issuer.requests.append(self.path)
            form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
            token = issuer.token(aud=form["resource"])
            body = json.dumps({"access_token": token, "token_type": "Bearer", "expires_in": 600})
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        # The path keeps it apart from an earlier issuer that had the same port.
        address = f"127.0.0.1:{server.server_port}/{next(_serial)}"
        issuer = Issuer(f"{'https' if tls else 'http'}://{address}", algorithm, use)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield issuer
        finally:
            server.shutdown()


def join_request(token):
    key = PrivateKey.generate()
    user = nkeys.from_seed(bytearray(nats_auth.new_seed("user").encode()))
    body = {"token": token, "public_key": key.public.text, "nats_user": user.public_key.decode()}
    signed = "capneg.v1.join\n{public_key}\n{nats_user}\n{token}".format(**body).encode()
    for field, signer in (("key_proof", key), ("nats_proof", user)):
        body[field] = base64.urlsafe_b64encode(signer.sign(signed)).decode().rstrip("=")
    return body


def post_join(stack, body):
    """`body` may be just a token."""
    body = join_request(body) if isinstance(body, str) else body
    return httpx.post(stack.info["join_url"], json=body, trust_env=False, verify=False, timeout=30)
