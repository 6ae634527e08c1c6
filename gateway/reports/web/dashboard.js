// Keeps the filters in the address and the key out of it. The server draws every view.
"use strict";

const REFRESH_MS = 15000;
const $ = (id) => document.getElementById(id);
const SEARCH = ["find", "key", "user", "label", "status", "slower_than"];
const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;
let loading = null;

function addressWith(name, value) {
  const address = new URL(location.href);
  const isPeriod = name === "since" || name === "week";
  const outdated = [...(isPeriod ? ["since", "until", "week"] : []), ...(name === "find" ? SEARCH : [])];
  for (const old of ["request", "trial", "before", ...outdated]) address.searchParams.delete(old);
  // A week or a date begins at the reader's own midnight, also for whoever is sent the address.
  if (name === "week" && !address.searchParams.has("tz")) address.searchParams.set("tz", ZONE);
  if (value) address.searchParams.set(name, value);
  else address.searchParams.delete(name);
  return address;
}

// Every time on the page is in one zone: that of the address, or else the reader's own.
function query() {
  const asked = new URLSearchParams(location.search);
  if (!asked.has("tz")) asked.set("tz", ZONE);
  return asked;
}

function go(address) {
  history.pushState(null, "", address);
  return load();
}

function say(problem) {
  $("problem").textContent = problem;
  $("problem").hidden = !problem;
}

function askForKey(problem) {
  sessionStorage.removeItem("key");
  $("view").replaceChildren();
  $("filters").hidden = $("sign-out").hidden = $("custom").hidden = true;
  $("sign-in").hidden = false;
  $("key").focus();
  say(problem);
}

function choose(select, value, text = value) {
  if (![...select.options].some((option) => option.value === value)) select.add(new Option(text, value));
  select.value = value;
}

function showFilters(answer) {
  const asked = new URLSearchParams(location.search);
  if (answer.teams) {
    const options = answer.teams.map((team) => new Option(team, team));
    $("team").replaceChildren(...(answer.is_admin ? [new Option("All teams", "")] : []), ...options);
  }
  choose($("team"), asked.get("team") || $("team").options[0]?.value || "");
  const since = asked.get("since") || "1h";
  if (asked.get("week")) choose($("since"), `week=${asked.get("week")}`, `Week ${asked.get("week")}`);
  else choose($("since"), asked.get("until") ? `${since} to ${asked.get("until")}` : since);
  $("sign-in").hidden = true;
  $("filters").hidden = false;
  // A gateway with no teams, and the demo, answer without a key.
  $("sign-out").hidden = false;
  $("sign-out").textContent = sessionStorage.getItem("key") ? "Sign out" : "Use a key";
}

function element(name, properties) {
  return Object.assign(document.createElement(name), properties);
}

function showView({ html = "", troubles = [], teams, is_admin }, isRefresh) {
  const view = $("view");
  const scrolled = isRefresh ? [...view.querySelectorAll(".scroll")].map((table) => table.scrollLeft) : [];
  view.innerHTML = html;
  view.querySelectorAll(".scroll").forEach((table, at) => (table.scrollLeft = scrolled[at] ?? 0));
  view.prepend(...troubles.map((text) => element("section", { className: "card trouble", textContent: text })));
  if (!html && teams) {
    const own = element("a", { textContent: is_admin ? "Show all teams" : `Show your own team, ${teams[0]}` });
    Object.assign(own.dataset, { set: "team", to: is_admin ? "" : teams[0] });
    view.appendChild(element("section", { className: "card empty" })).append(own);
  }
  for (const link of view.querySelectorAll("a[data-set]")) link.href = addressWith(link.dataset.set, link.dataset.to);
  for (const slot of view.querySelectorAll("[data-origin]")) slot.textContent = location.origin;
  for (const block of navigator.clipboard ? view.querySelectorAll(".command") : []) {
    const text = block.textContent;
    const button = element("button", { textContent: "Copy" });
    button.onclick = () => navigator.clipboard.writeText(text).then(() => (button.textContent = "Copied"));
    block.append(button);
  }
}

// A header carries bytes, so a key with letters beyond Latin-1 is sent as its UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

function ask(path, signal) {
  const key = sessionStorage.getItem("key");
  return fetch(path, { headers: key ? { authorization: `Bearer ${asBytes(key)}` } : {}, signal });
}

async function download(format) {
  const wanted = [...query()].filter(([name]) => ["team", "since", "until", "week", "tz"].includes(name));
  const response = await ask(`gateway/report?${new URLSearchParams([...wanted, ["format", format]])}`);
  if (!response.ok) return say((await response.json()).error.message);
  const name = response.headers.get("content-disposition").match(/filename="(.*)"/)[1];
  const href = URL.createObjectURL(await response.blob());
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

async function load({ quietly = false } = {}) {
  loading?.abort();
  const mine = (loading = new AbortController());
  const key = sessionStorage.getItem("key");
  $("view").setAttribute("aria-busy", !quietly);
  try {
    const response = await ask(`dashboard/view?${query()}`, mine.signal);
    const answer = await response.json();
    if (response.status === 401) return askForKey(key ? answer.error.message : "");
    if (response.ok && !answer.is_admin) {
      // So that the address names the team when it is shared.
      const address = new URL(location.href);
      address.searchParams.set("team", answer.teams[0]);
      history.replaceState(null, "", address);
    }
    if (!quietly) showFilters(answer); // which would close a list that is open
    showView(answer, quietly);
    say(response.ok ? "" : answer.error.message);
  } catch (error) {
    if (!mine.signal.aborted) say("The gateway cannot be reached. What is shown may be out of date.");
  } finally {
    if (loading === mine) {
      loading = null;
      $("view").setAttribute("aria-busy", false);
    }
  }
}

function applyTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = localStorage.getItem("theme") || system;
  document.documentElement.dataset.theme = theme;
  $("theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
}

$("theme").onclick = () => {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
};
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  load();
};
$("sign-out").onclick = () => {
  loading?.abort();
  history.replaceState(null, "", location.pathname); // the next key may be another team's
  askForKey("");
};
$("refresh").onclick = () => load();
$("team").onchange = () => go(addressWith("team", $("team").value));
$("custom").onsubmit = (event) => {
  event.preventDefault();
  const address = addressWith("since", $("from").value);
  if ($("to").value) address.searchParams.set("until", $("to").value);
  if (!address.searchParams.has("tz")) address.searchParams.set("tz", ZONE);
  $("custom").hidden = true;
  go(address);
};
$("view").onsubmit = (event) => {
  event.preventDefault();
  const address = addressWith("find", "1");
  for (const [name, value] of new FormData(event.target)) if (value.trim()) address.searchParams.set(name, value.trim());
  go(address);
};
$("since").onchange = () => {
  $("custom").hidden = $("since").value !== "custom";
  if (!$("custom").hidden) return $("from").focus();
  const [value, name = "since"] = $("since").value.split("=").reverse();
  const [start, until] = value.split(" to ");
  const address = addressWith(name, start);
  if (until) address.searchParams.set("until", until);
  go(address);
};
$("download").onchange = () => {
  download($("download").value).catch(() => say("The gateway cannot be reached."));
  $("download").value = "";
};
$("view").onclick = async (event) => {
  const link = event.target.closest("a[data-set]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  await go(link.href);
  $("view").focus({ preventScroll: true });
  scrollTo(0, 0);
};
onpopstate = () => load();
setInterval(() => {
  // A refresh would take the focus or the selection from someone who is using it.
  const focused = document.activeElement;
  const inUse = (focused !== $("view") && $("view").contains(focused)) || !getSelection().isCollapsed || $("view").querySelector("details[open]");
  if (!document.hidden && !loading && !inUse && $("sign-in").hidden) load({ quietly: true });
}, REFRESH_MS);

applyTheme();
load();
