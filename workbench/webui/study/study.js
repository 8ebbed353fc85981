// The cases lie below the plot, where a press in the table of means would change them unseen.
document.addEventListener("click", ({ target }) => {
  if (target.closest("#wb-study-results .means button")) {
    document.querySelector("#wb-study-results .cases").scrollIntoView({ behavior: "smooth", block: "start" });
  }
});
