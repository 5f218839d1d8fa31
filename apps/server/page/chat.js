
// The conversation lives in this tab alone, and so does the key.

const POLL_MS = { answering: 250, idle: 2000 };
let messages = [], answering = null, pollTimer;

async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  byId("unlock").hidden = response.status !== 401;
  if (response.status === 401 && key) byId("key-label").textContent = "That key is wrong";
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function poll() {
  try {
    if (!document.hidden) showActivity(await (await request("activity")).json());
  } catch {
    byId("reads").textContent = byId("unlock").hidden ? "The server does not answer." : "Give a key to see this.";
  }
  clearTimeout(pollTimer);
  if (byId("unlock").hidden) pollTimer = setTimeout(poll, answering ? POLL_MS.answering : POLL_MS.idle);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", next; !(next = await reader.read()).done;) {
    const events = (unread + next.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map(event => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection was lost");
}

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const log = byId("log"), atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function answerView(reply) {
  const thought = element("div"), answer = element("div", [], { className: "answer" });
  const reasoning = element("details", [element("summary", ["Reasoning"]), thought], { hidden: true, open: true });
  const note = element("p", ["Reading…"], { className: "note" });
  byId("log").append(element("article", [reasoning, answer, note], { className: "assistant" }));
  let frame = 0;
  const draw = () => following(() => {
    frame = 0;
    reasoning.hidden = !reply.reasoning_content;
    thought.textContent = reply.reasoning_content;
    if (reply.content && !answer.hasChildNodes()) reasoning.open = false;
    answer.replaceChildren(...markdown(reply.content));
  });
  return {
    update() {
      note.textContent = "";
      frame ||= requestAnimationFrame(draw);
    },
    end(text, isError) {
      draw();
      note.classList.toggle("error", isError);
      following(() => { note.textContent = text; });
    },
  };
}

// Returns a line of figures.
async function streamInto(reply, view) {
  const body = JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal: answering.signal });
  let first, tokens = 0, isCut = false;
  for await (const { choices: [choice], usage } of chunksOf(response)) {
    first ??= performance.now();
    tokens = usage?.completion_tokens ?? tokens;
    isCut ||= choice?.finish_reason === "length";
    for (const part of ["content", "reasoning_content"]) reply[part] += choice?.delta[part] ?? "";
    view.update();
  }
  const rate = tokens > 1 ? ` at ${(1000 * (tokens - 1) / (performance.now() - first)).toFixed(1)} tok/s` : "";
  return `${tokens} tokens${rate}${isCut ? "; cut short by the limit or the context" : ""}`;
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = !!controller;
  byId("stop").hidden = !controller;
}

async function send() {
  const content = byId("text").value.trim(), conversation = messages;
  if (!content || answering) return;
  byId("text").value = "";
  conversation.push({ role: "user", content });
  byId("log").append(element("article", [content], { className: "user" }));
  const reply = { role: "assistant", content: "", reasoning_content: "" }, view = answerView(reply);
  byId("log").scrollTop = byId("log").scrollHeight;
  setAnswering(new AbortController());
  poll();
  try {
    view.end(await streamInto(reply, view), false);
  } catch (error) {
    const stopped = answering.signal.aborted;
    view.end(stopped ? "Stopped" : `Error: ${error.message}`, !stopped);
  }
  if (reply.content) {
    conversation.push(reply.reasoning_content ? reply : { role: reply.role, content: reply.content });
  } else {  // an unanswered message can be sent again
    conversation.pop();
    byId("text").value ||= content;
  }
  setAnswering(null);
  poll();
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", event => {
    event.preventDefault();
    action();
  });
}

onSubmit("ask", send);
onSubmit("unlock", () => {
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  poll();
});
byId("text").addEventListener("keydown", event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => answering?.abort());
byId("clear").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  byId("log").replaceChildren();
});
poll();
