// What comes before there is anything to show: the token, and a first table.
import { alarm, html, nothing, onSubmit } from "../elements.js";

export function signInPanel(onToken) {
  const submit = ({ token }) => {
    [sessionStorage.token, token.value] = [token.value.trim(), ""];
    onToken();
  };
  return html`<section>
    <h2>This server needs a token</h2>
    <form class="controls" @submit=${onSubmit(submit)}>
      <input name="token" aria-label="Token" type="password" autocomplete="off" required />
      <button>Show</button>
    </form>
    ${sessionStorage.token ? html`<p role="alert">${alarm("That token is wrong.")}</p>` : nothing}
    <p class="quiet">The read token is enough. It stays in this tab.</p>
  </section>`;
}

export function firstStepPanel() {
  const token = sessionStorage.token ? ` -H "Authorization: Bearer $PARAMSERVER_TOKEN"` : "";
  const post = (path, body) =>
    `curl '${new URL(path, location)}' -H 'Content-Type: application/json'${token} \\\n  -d '${body}'`;
  const commands = [
    post(
      "v1/tables",
      `{"name": "items", "kind": "sparse", "dim": 2, "optimizer": {"type": "adagrad", "lr": 0.1}}`,
    ),
    post("v1/tables/items/push_sparse", `{"ids": [7], "grads": [[0.1, -0.2]]}`),
  ];
  return html`<section id="first-step" class="wide">
    <h2>There are no tables yet</h2>
    <p>Create an embedding table and push a gradient to it. It will show up here.</p>
    <pre>${commands.join("\n")}</pre>
    ${token ? html`<p>First set <code>PARAMSERVER_TOKEN</code> to the token that may write.</p>` : nothing}
    <p>Or <a href="docs">try the API in your browser</a>.</p>
  </section>`;
}

export function emptyReplicaPanel() {
  return html`<section class="wide">
    <h2>This replica has no tables yet</h2>
    <p>
      It gets those of its source that match <code>--follow-tables</code>, each once it is whole.
    </p>
  </section>`;
}

export function sparePanel() {
  return html`<section id="spare">
    <h2>This server is a spare</h2>
    <p>It holds no rows. Add it to a cluster with <code>paramserver resize</code>, or stop it.</p>
  </section>`;
}
