// Written by `enforcer init`. After a file tool was denied, this gives the model the reason. It decides nothing.
import { existsSync, readFileSync } from "node:fs";
import { basename } from "node:path";

const DENIALS = "/run/enforcer/denials";

// The latest denial of a file that `error` names, or else the latest of all if it speaks of permissions.
function reasonFor(error) {
  if (!existsSync(DENIALS)) return undefined;
  const denials = readFileSync(DENIALS, "utf8").split("\n").filter(Boolean).reverse();
  if (denials.some((denial) => error.includes(denial))) return undefined;
  if (!/EACCES|permission ?denied/i.test(error)) return undefined;
  return denials.find((denial) => error.includes(basename(denial.match(/ on '(.*?)' /)?.[1] ?? "\0"))) ?? denials[0];
}
