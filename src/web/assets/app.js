// Moves between views without reloading the timeline, fetches diffs as they are opened, and has the keys.

import { Timeline, formatTime, parameter, setParameter, withParameter } from "./timeline.js";

/** The parameters that say how things are shown. They stay from one view to the next. */
const KEPT = ["t", "view"];
const offline = /** @type {HTMLElement} */ (document.getElementById("offline"));
const timeline = new Timeline(visit, refreshIfLive, (isDown) => (offline.hidden = !isDown));
/** Only the latest request's answer is shown. */
let latest = 0;

/** @returns {HTMLElement} */
function main() {
  return /** @type {HTMLElement} */ (document.querySelector("main"));
}

/**
 * @param {string} address
 * @param {RequestInit} [options]
 */
async function fetchPage(address, options) {
  const response = await fetch(address, options);
  offline.hidden = response.status !== 403;
  return { response, page: new DOMParser().parseFromString(await response.text(), "text/html") };
}

/**
 * @param {string} address
 * @param {"push" | "back" | "post" | "refresh"} [how]
 */
async function visit(address, how = "push") {
  const own = ++latest;
  document.body.classList.toggle("busy", how !== "refresh");
  try {
    const { response, page } = await fetchPage(address, { method: how === "post" ? "POST" : "GET" });
    const [next, top] = [page.querySelector("main"), page.getElementById("top")];
    if (own !== latest || !next || !top) return;
    if (how === "push" || how === "post") {
      const kept = KEPT.reduce((url, name) => withParameter(url, name, parameter(name)), response.url);
      history[how === "post" ? "replaceState" : "pushState"](null, "", kept);
    }
    const focused = items().findIndex((item) => item === document.activeElement);
    if (how !== "refresh") document.getElementById("top")?.replaceWith(top);
    main().replaceWith(next);
    document.title = page.title;
    adorn(next);
    if (how === "refresh") items()[focused]?.focus({ preventScroll: true });
    else next.focus({ preventScroll: true });
    if (how === "push" || how === "post") scrollTo(0, 0);
    if (how !== "refresh") timeline.follow(how === "post");
  } catch {
    offline.hidden = false;
  } finally {
    if (own === latest) document.body.classList.remove("busy");
  }
}

function refreshIfLive() {
  if (main().querySelector("[data-live]") && !document.body.classList.contains("busy"))
    void visit(location.href, "refresh");
}

/** @param {HTMLDetailsElement} details */
async function load(details) {
  const [address, body] = [details.dataset.src, details.querySelector(":scope > .body")];
  if (!details.open || !address || !body) return;
  delete details.dataset.src;
  try {
    const { page } = await fetchPage(address);
    body.replaceChildren(...(page.querySelector("main") ?? page.body).childNodes);
    adorn(body);
  } catch {
    details.dataset.src = address;
    offline.hidden = false;
  }
}

/** @param {Element} part */
function adorn(part) {
  for (const time of part.querySelectorAll("time")) time.textContent = formatTime(Date.parse(time.dateTime));
  for (const details of part.querySelectorAll("details")) void load(details);
  const view = parameter("view") ?? (matchMedia("(max-width: 860px)").matches ? "unified" : "split");
  document.body.dataset.view = view;
  for (const button of document.querySelectorAll("button[data-view]"))
    button.ariaPressed = String(button.getAttribute("data-view") === view);
  for (const link of document.querySelectorAll("#top nav a")) {
    if (link instanceof HTMLAnchorElement) link.ariaCurrent = link.pathname === location.pathname ? "page" : null;
  }
}

/** @param {string} view */
function setView(view) {
  setParameter("view", view);
  adorn(main());
}

function items() {
  return [...main().querySelectorAll(".item")].filter((item) => item instanceof HTMLElement);
}

/** @param {number} by */
function moveFocus(by) {
  const all = items();
  const at = all.findIndex((item) => item.contains(document.activeElement));
  all[Math.max(0, Math.min(all.length - 1, at + by))]?.focus();
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
}

/** @type {Record<string, () => void>} */
const KEYS = {
  "/": () => /** @type {HTMLInputElement} */ (document.querySelector("[type=search]")).select(),
  "?": () => document.getElementById("keys")?.togglePopover(),
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  v: () => setView(document.body.dataset.view === "split" ? "unified" : "split"),
  "+": () => timeline.zoom(0.5),
  "=": () => timeline.zoom(0.5),
  "-": () => timeline.zoom(2),
  "[": () => timeline.pan(-0.25),
  "]": () => timeline.pan(0.25),
  0: () => timeline.show(null),
};

document.addEventListener("keydown", (event) => {
  if (event.target instanceof HTMLInputElement) {
    if (event.key === "Escape") main().focus();
  } else if (!event.ctrlKey && !event.metaKey && !event.altKey) {
    const link = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
    const act = link instanceof HTMLElement ? () => link.click() : KEYS[event.key];
    if (act) event.preventDefault();
    act?.();
  }
});

document.addEventListener("click", (event) => {
  const target = event.target instanceof Element ? event.target.closest("a, button") : null;
  if (target instanceof HTMLAnchorElement) {
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || target.hasAttribute("download"))
      return;
    event.preventDefault();
    void visit(target.href);
  } else if (target instanceof HTMLElement) {
    if (target.dataset.view) setView(target.dataset.view);
    if (target.id === "theme") switchTheme();
    if ("back" in target.dataset) history.back();
    if ("copy" in target.dataset) {
      void navigator.clipboard
        .writeText(target.previousElementSibling?.textContent ?? "")
        .then(() => (target.textContent = "Copied"));
    }
  }
});

document.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  const fields = [...form.querySelectorAll("input")];
  event.preventDefault();
  if (form.method === "post") for (const button of form.querySelectorAll("button")) button.disabled = true;
  void visit(
    fields.reduce((url, field) => withParameter(url, field.name, field.value), form.action),
    form.method === "post" ? "post" : "push",
  );
});

document.addEventListener(
  "toggle",
  (event) => event.target instanceof HTMLDetailsElement && void load(event.target),
  true,
);
addEventListener("popstate", () => void visit(location.href, "back"));

const theme = localStorage.getItem("theme");
if (theme) document.documentElement.dataset.theme = theme;
adorn(main());
timeline.follow(true);
