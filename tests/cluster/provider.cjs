// An OpenID provider on loopback, with a new signing key at each start.
// Usage: node provider.cjs PORT ALGORITHM
const { generateKeyPairSync } = require("node:crypto");
const { pathToFileURL } = require("node:url");

const [port, alg] = process.argv.slice(2);
const kinds = { RS256: ["rsa", { modulusLength: 2048 }], ES256: ["ec", { namedCurve: "P-256" }] };
const key = generateKeyPairSync(...kinds[alg]).privateKey.export({ format: "jwk" });
const groups = { ada: ["staff", "ml"], bob: ["sales"] };

import(pathToFileURL(require.resolve("oidc-provider"))).then(({ Provider }) => {
  const provider = new Provider(`http://127.0.0.1:${port}`, {
    jwks: { keys: [key] },
    clients: Object.keys(groups).map((name) => ({
      client_id: name,
      client_secret: "only-for-this-test",
      token_endpoint_auth_method: "client_secret_post",
      id_token_signed_response_alg: alg,
      grant_types: ["client_credentials"],
      response_types: [],
    })),
    features: {
      clientCredentials: { enabled: true },
      devInteractions: { enabled: false },
      resourceIndicators: {
        getResourceServerInfo: () => ({ scope: "", accessTokenFormat: "jwt", jwt: { sign: { alg } } }),
      },
    },
    extraTokenClaims: (_, token) => ({ groups: groups[token.clientId] }),
  });
  provider.listen(port, "127.0.0.1");
});
