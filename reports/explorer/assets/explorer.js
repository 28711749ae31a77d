// The one owner of a tab's state.
//
// `base` is the last state that the server confirmed, and `pending` all that the user has done
// since. Every request carries both, so a newer one includes every older one, and a reply to an
// older one can be dropped. The page changes only when the newest is answered, and all at once.
window.lens = (() => {
  const POLL = 500, HEARTBEAT = 2000;
  const fromAddress = () => Object.fromEntries(new URLSearchParams(location.search));
  const set = (id, props) => dash_clientside.set_props(id, props);
  const typed = (value) => String(value ?? "");

  let base = fromAddress(), pending = [], asked = 0;
  let isWaiting = false, isNewEntry = false, isGone = false, poll;
  const shown = {};  // what each property holds, by "id.name"
  const traces = {};

  async function ask(isQuiet = false) {
    const id = ++asked, body = JSON.stringify({ base, events: pending, isQuiet });
    const sent = fetch("ask", { method: "POST", headers: { "Content-Type": "application/json" }, body });
    clearTimeout(poll);
    isWaiting = true;
    status(!isQuiet);
    // With no reply the events stay pending, and the heartbeat sends them once the server is back.
    const reply = await sent.then((response) => response.json()).catch(() => null);
    if (reply && id === asked) show(reply);
  }

  function act(source, value) {
    pending.push({ source, value });
    isNewEntry = true;
    ask();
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

    const search = `?${new URLSearchParams(reply.query)}`;
    if (search !== location.search) history[isNewEntry ? "pushState" : "replaceState"](null, "", search);
    [base, pending, isWaiting, isNewEntry] = [reply.query, [], false, false];
    status(false);
    if (reply.isFitting) poll = setTimeout(() => ask(true), POLL);
  }

  // Plotly takes any new array for new data, so traces that are as before keep their arrays.
  function withOldTraces(key, figure) {
    const text = JSON.stringify(figure.data);
    if (traces[key]?.text !== text) traces[key] = { text, data: figure.data };
    return { ...figure, data: traces[key].data };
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
  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-source]");
    // Later, so that a number which this click has just committed comes first.
    if (button) setTimeout(() => act(button.dataset.source, button.dataset.value), 30);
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
    // A control also reports what we gave it, and what it holds when it is only opened.
    control(id, value) {
      const key = `${id}.value`;
      if (!(key in shown) || shown[key] === typed(value)) return;
      shown[key] = typed(value);
      act(id, value);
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
window.dashAgGridFunctions = { editCell: lens.cell };
