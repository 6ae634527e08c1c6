// Keeps the filters in the address and the key out of it. The server draws every view.
"use strict";

const REFRESH_MS = 15000;
const $ = (id) => document.getElementById(id);
let loading = null;

function addressWith(name, value) {
  const address = new URL(location.href);
  address.searchParams.delete("request");
  if (value) address.searchParams.set(name, value);
  else address.searchParams.delete(name);
  return address;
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
  $("filters").hidden = $("sign-out").hidden = true;
  $("sign-in").hidden = false;
  $("key").focus();
  say(problem);
}

function choose(select, value) {
  if (![...select.options].some((option) => option.value === value)) select.add(new Option(value, value));
  select.value = value;
}

function showFilters(answer) {
  const asked = new URLSearchParams(location.search);
  if (answer) {
    const options = answer.teams.map((team) => new Option(team, team));
    $("team").replaceChildren(...(answer.is_admin ? [new Option("All teams", "")] : []), ...options);
  }
  choose($("team"), asked.get("team") || $("team").options[0]?.value || "");
  choose($("since"), asked.get("since") || "1h");
  $("sign-in").hidden = true;
  $("filters").hidden = false;
  $("sign-out").hidden = !sessionStorage.getItem("key");
}

function showView(html) {
  const view = $("view");
  view.innerHTML = html;
  for (const link of view.querySelectorAll("a[data-set]")) link.href = addressWith(link.dataset.set, link.dataset.to);
  for (const slot of view.querySelectorAll("[data-origin]")) slot.textContent = location.origin;
  for (const block of navigator.clipboard ? view.querySelectorAll(".yaml") : []) {
    const text = block.textContent;
    const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
    button.onclick = () => navigator.clipboard.writeText(text).then(() => (button.textContent = "Copied"));
    block.append(button);
  }
}

// A header carries bytes, so a key with letters beyond Latin-1 is sent as its UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function load({ quietly = false } = {}) {
  loading?.abort();
  const mine = (loading = new AbortController());
  const key = sessionStorage.getItem("key");
  $("view").setAttribute("aria-busy", !quietly);
  try {
    const headers = key ? { authorization: `Bearer ${asBytes(key)}` } : {};
    const response = await fetch(`dashboard/view${location.search}`, { headers, signal: mine.signal });
    const answer = await response.json();
    if (response.status === 401) return askForKey(key ? answer.error.message : "");
    showFilters(response.ok ? answer : null);
    showView(response.ok ? answer.html : "");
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
  askForKey("");
};
$("refresh").onclick = () => load();
for (const name of ["team", "since"]) $(name).onchange = () => go(addressWith(name, $(name).value));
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
  const inUse = (focused !== $("view") && $("view").contains(focused)) || focused.matches("select") || !getSelection().isCollapsed;
  if (!document.hidden && !loading && !inUse && $("sign-in").hidden) load({ quietly: true });
}, REFRESH_MS);

applyTheme();
load();
