// Elements. Names come from users, so they reach the page only as text nodes and attribute values.
//
//   el("td.n.quiet", {title: "why", onclick: act}, "text", child, [more], null)
//
// The attributes are optional. Children that are null, undefined, false or "" are left out. `style` is an
// object, such as {width: "40%", "--hue": 3}, as the page's policy forbids the attribute. `svg` is the same for
// SVG. `patch(parent, ...children)` makes what is on the page equal to new elements, and keeps focus, scroll,
// selection and open <details>. So a handler must find its element by `event.currentTarget`. Give the items of a
// list that changes a `key`. An element with `keep` is put on the page itself, and not copied.

const byId = (id) => document.getElementById(id);
const el = (name, ...rest) => build("http://www.w3.org/1999/xhtml", name, rest);
const svg = (name, ...rest) => build("http://www.w3.org/2000/svg", name, rest);

function build(space, name, children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElementNS(space, tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || (value === false && !key.startsWith("aria-"))) continue;
    if (key === "key" || key === "keep") made[key] = value;
    else if (key === "class") classes.push(value);
    else if (key === "style") for (const each of Object.entries(value)) made.style.setProperty(...each);
    else if (key.startsWith("on")) listen(made, key.slice(2), value);
    else made.setAttribute(key, value);
  }
  if (classes.length) made.setAttribute("class", classes.join(" "));
  for (const child of nodesOf(children)) made.append(child.keep ? standIn(child) : child);
  return made;
}

// To put a kept element into a new parent would take it off the page, so that waits until `patch`.
function standIn(kept) {
  return Object.assign(document.createComment(""), { kept });
}

function withKept(node) {
  for (const child of [...node.childNodes]) {
    if (child.kept) child.replaceWith(child.kept);
    else if (child.firstChild) withKept(child);
  }
  return node;
}

function nodesOf(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

function listen(element, type, handler) {
  (element.handlers ??= {})[type] = handler;
  element.addEventListener(type, callHandler);
}

function callHandler(event) {
  return this.handlers[event.type]?.(event);
}

function patch(parent, ...children) {
  const kind = (node) => `${node.nodeName} ${node.key ?? ""}`;
  const old = grouped([...parent.childNodes].filter((node) => !node.keep).reverse(), kind);
  const wanted = nodesOf(children).map((node) => {
    if (node.kept || node.keep) return node.kept ?? node;
    const twin = old.get(kind(node))?.pop();
    return twin ? copyOnto(twin, node) : withKept(node);
  });
  const staying = new Set(wanted);
  for (const node of [...parent.childNodes]) if (!staying.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving an element drops its focus and selection, so the others move around it.
    if (node === next || (node.parentNode === parent && inUse(node))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const inUse = (node) => node.contains(document.activeElement) || isSelected(node);

function isSelected(node) {
  return Boolean(selected?.intersectsNode(node));
}

// Asking for the selection lays the page out, so it is asked for only when it changes.
let selected = null;
document.addEventListener("selectionchange", () => {
  const selection = getSelection();
  selected = selection.isCollapsed ? null : selection.getRangeAt(0);
});

function copyOnto(old, fresh) {
  if (old === fresh) return old;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data && !isSelected(old)) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  old.handlers &&= {};
  for (const [type, handler] of Object.entries(fresh.handlers ?? {})) listen(old, type, handler);
  patch(old, [...fresh.childNodes]);
  return old;
}

// Tells a screen reader.
function announce(text) {
  byId("spoken").textContent = text;
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}
