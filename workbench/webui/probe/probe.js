// The region is a field, so the browser keeps it over a reload. The box on the picture follows that field.
const field = () => document.querySelector("#wb-probe input");
const followed = new WeakMap(); // what each picker last showed, so that a redraw does not disturb a drag

function follow() {
  const [input, picker] = [field(), document.querySelector("#wb-probe wb-region")];
  if (!input || !picker || followed.get(picker) === `${input.name}=${input.value}`) return;
  followed.set(picker, `${input.name}=${input.value}`);
  const size = picker.getAttribute("size").split(",");
  const sides = (input.value.match(/\d+/g) ?? []).map((side, index) => Math.min(side, size[index % 2]));
  picker.value = sides.length === 4 && sides[0] < sides[2] && sides[1] < sides[3] ? sides : null;
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("#wb-probe wb-region")) wb.set(field().name, target.value?.join(", ") ?? "");
});
document.addEventListener("input", follow);
new MutationObserver(follow).observe(document.body, { childList: true, subtree: true });
