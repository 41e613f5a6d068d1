// A request as a program. It reads the key from the environment, so that it is safe to share.

const KEY_VARIABLE = "DECISIOND_API_KEY";

const jsonEscape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The same JSON, without the characters that a terminal or an editor would act on. */
function pasteable(body) {
  return body.replaceAll("\t", "  ").replace(/[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, jsonEscape);
}

// A here-document needs no quoting, and has no limit on its size as an argument has. No line of JSON is the word JSON.
function curl(url, { headers, body }, needsKey) {
  const lines = [
    `curl -sS ${shellQuoted(url)}`,
    ...Object.entries(headers).map(([name, value]) => `-H ${shellQuoted(`${name}: ${value}`)}`),
    ...(needsKey ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    "--data-binary @- <<'JSON'",
  ];
  return `${lines.join(" \\\n  ")}\n${pasteable(body)}\nJSON\n`;
}

function python(url, { headers, body }, needsKey) {
  const fields = Object.entries(headers).map(([name, value]) => `${JSON.stringify(name)}: ${JSON.stringify(value)}`);
  if (needsKey) fields.push(`"Authorization": "Bearer " + os.environ["${KEY_VARIABLE}"]`);
  // Three apostrophes in a row would end the raw string.
  const literal = pasteable(body).replace(/'(?='')/g, jsonEscape);
  return `import json
${needsKey ? "import os\n" : ""}from urllib.request import Request, urlopen

body = r'''${literal}'''
headers = {${fields.join(", ")}}
with urlopen(Request(${JSON.stringify(url)}, body.encode(), headers)) as response:
    print(json.dumps(json.load(response), indent=2))
`;
}

export const SNIPPETS = { curl, python };
