// The one owner of a tab's state.
//
// `base` is the address that changes start from, and `pending` all that the user has done since.
// Every request carries both, so a newer one includes every older one, and a reply to an older one
// can be dropped. The page changes only when the newest is answered, and all at once. Each event
// carries `seen`, the address that the page was showing when the user made it.
window.lens = (() => {
  const POLL = 500, HEARTBEAT = 2000, PROMPT = ["model", "seed", "noise", "points"];
  const fromAddress = () => Object.fromEntries(new URLSearchParams(location.search));
  const toAddress = (query) => `?${new URLSearchParams(query)}`;
  const set = (id, props) => dash_clientside.set_props(id, props);
  const typed = (value) => String(value ?? "");

  let base = fromAddress(), seen = null, pending = [], asked = 0;
  let isWaiting = false, isNewEntry = false, isGone = false, poll, grid;
  const shown = {};  // what each property holds, by "id.name"
  const traces = {};

  async function ask(isQuiet = false) {
    const id = ++asked, body = JSON.stringify({ base, events: pending, isQuiet });
    const sent = fetch("ask", { method: "POST", headers: { "Content-Type": "application/json" }, body });
    clearTimeout(poll);
    isWaiting = true;
    status(!isQuiet);
    // With no reply the events stay pending, and the heartbeat sends them once the server is back.
    const response = await sent.catch(() => null);
    const reply = response?.ok && await response.json().catch(() => null);
    // What is being typed belongs to the prompt that is about to go.
    if (reply && seen && id === asked && PROMPT.some((key) => reply.query[key] !== seen[key])) commitCell();
    if (id !== asked) return;
    if (reply) show(reply);
    else if (response) giveUp(response.status);
    else isGone = true;
  }

  // The server is there and could not answer, so asking the same again would fail for ever.
  function giveUp(code) {
    set("failure", { children: `The server could not do that (HTTP ${code}), so it was undone.` });
    const isUndone = pending.length > 0;
    [pending, isWaiting, isNewEntry] = [[], false, false];
    status(false);
    if (isUndone) ask(true);
  }

  function act(source, value) {
    if (!pending.length) set("failure", { children: "" });
    pending.push({ source, value, seen });
    isNewEntry = true;
    ask();
  }

  // A control also reports what we gave it, and what it holds when it is only opened.
  function control(id, value) {
    const key = `${id}.value`;
    if (!(key in shown) || shown[key] === typed(value)) return;
    shown[key] = typed(value);
    act(id, value);
  }

  const commitCell = () => grid?.stopEditing();

  // Sends what has been typed and not yet entered. It comes before whatever the user does next,
  // since a chart takes no focus, and the controls report a loss of focus only later.
  function commit(field) {
    commitCell();
    if (field?.matches(".control input")) control(field.id, field.value);
  }

  function show(reply) {
    const changes = {};
    const change = (key, value) => {
      const [id, name] = key.split(".");
      (changes[id] ??= {})[name] = value;
    };
    for (const [key, value] of Object.entries(reply.props)) {
      // What has not changed is left alone, so that text which is being typed stays.
      const text = key.endsWith(".value") ? typed(value) : JSON.stringify(value);
      if (shown[key] !== text) change(key, key.endsWith(".figure") ? withOldTraces(key, value) : value);
      shown[key] = text;
    }
    Object.entries(reply.once).forEach(([key, value]) => change(key, value));
    Object.entries(changes).forEach(([id, props]) => set(id, props));

    const search = toAddress(reply.query);
    if (reply.earlier) history.pushState(null, "", toAddress(reply.earlier));
    if (search !== location.search) history[isNewEntry ? "pushState" : "replaceState"](null, "", search);
    [base, seen, pending, isWaiting, isNewEntry] = [reply.query, reply.query, [], false, false];
    document.body.classList.add("ready");  // until then, nothing can be typed that would be lost
    if (changes.above) requestAnimationFrame(showSelectedLayer);
    status(false);
    if (reply.isFitting) poll = setTimeout(() => ask(true), POLL);
  }

  // Plotly takes any new array for new data, so traces that are as before keep their arrays.
  function withOldTraces(key, figure) {
    const text = JSON.stringify(figure.data);
    if (traces[key]?.text !== text) traces[key] = { text, data: figure.data };
    return { ...figure, data: traces[key].data };
  }

  function showSelectedLayer() {
    const box = document.getElementById("layers"), row = box?.querySelector("[aria-selected=true]");
    if (!row) return;
    const [outer, inner] = [box, row].map((part) => part.getBoundingClientRect());
    if (inner.top < outer.top + 24 || inner.bottom > outer.bottom) box.scrollTop += inner.top - outer.top - 60;
  }

  function status(isBusy) {
    document.body.classList.toggle("busy", isBusy);
    document.querySelector("main")?.setAttribute("aria-busy", isBusy);
  }

  async function heartbeat() {
    const isUp = await fetch("alive", { cache: "no-store" }).then((r) => r.ok, () => false);
    document.body.classList.toggle("gone", !isUp);
    if (isUp && isGone && isWaiting) ask();
    isGone = !isUp;
    setTimeout(heartbeat, HEARTBEAT);
  }

  addEventListener("popstate", () => {
    [base, pending, isNewEntry] = [fromAddress(), [], false];
    ask();
  });
  document.addEventListener("focusout", ({ target }) => {
    if (target.matches(".control input")) control(target.id, target.value);
  }, true);
  document.addEventListener("pointerup", ({ target }) => {
    if (!target.closest("#table, .control")) commit(document.activeElement);
  }, true);
  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-source]");
    if (!button) return;
    commit(document.activeElement);
    act(button.dataset.source, button.dataset.value);
  });
  document.addEventListener("keydown", (event) => {
    const side = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
    const tab = side && event.target.matches("[role=tab]") && event.target[side];
    if (tab) (tab.focus(), tab.click());
  });

  return {
    start() {
      ask();
      heartbeat();
    },
    control,
    // The grid hands itself over when a cell is opened.
    editing({ api }) {
      grid = api;
    },
    // The table's setter. It asks at once, and the grid redraws while the server works.
    cell({ data, node, column, newValue }) {
      const colId = column.getColId();
      if (typed(newValue) === typed(data[colId])) return false;
      data[colId] = newValue;
      const rows = JSON.parse(shown["table.rowData"]);
      rows[node.rowIndex][colId] = typed(newValue) === typed(+newValue) ? +newValue : typed(newValue);
      shown["table.rowData"] = JSON.stringify(rows);
      act("table", [{ rowIndex: node.rowIndex, colId, value: newValue }]);
      return true;
    },
    clicked(id, data) {
      if (!data) return;
      const { x, y } = data.points[0];
      act("click", { selects: JSON.parse(shown[`${id}.figure`]).layout.meta, x, y });
      set(id, { clickData: null });
    },
    // A file past the limit is never sent. Clearing the control lets the same one be chosen again.
    file(contents, name, limit) {
      if (!contents) return;
      act("file", { name, contents: contents.length <= limit ? contents : null });
      set("upload", { contents: null });
    },
  };
})();
window.dashAgGridFunctions = { editCell: lens.cell, editing: lens.editing };
