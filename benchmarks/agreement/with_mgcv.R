# Fits the models that with_mgcv.py wrote to a folder, and writes each one's results there.
suppressPackageStartupMessages({ library(mgcv); library(lme4) })
folder <- commandArgs(TRUE)[1]

with_lmer <- function(case, d) {
  control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-11),
                         check.conv.singular = "ignore", calc.derivs = FALSE)
  m <- lmer(as.formula(case$r_formula), d, weights = w, control = control)
  list(link = unname(predict(m)), coef = as.list(fixef(m)),
       errors = as.list(sqrt(diag(as.matrix(vcov(m))))), dispersion = sigma(m)^2,
       variances = I(sort(unname(unlist(VarCorr(m))))))
}

with_bam <- function(case, d) {
  # One chunk, since bam otherwise places its knots from a sample.
  m <- bam(as.formula(case$r_formula), eval(str2lang(case$r_family)), d, weights = w,
           knots = if (grepl("'cc'", case$r_formula)) list(t = c(0, 24)),
           chunk.size = nrow(d), control = gam.control(epsilon = 1e-11))
  p <- predict(m, d, se.fit = TRUE)
  random <- Filter(function(s) inherits(s, "random.effect"), m$smooth)
  variances <- vapply(random, function(s) m$sig2 * s$S.scale / m$sp[s$first.sp], 0)
  list(link = as.vector(p$fit), link_errors = as.vector(p$se.fit), coef = as.list(coef(m)),
       errors = as.list(setNames(sqrt(diag(m$Vp)), names(coef(m)))), dispersion = m$sig2,
       p_values = I(as.numeric(summary(m, re.test = FALSE)$s.pv)),
       edf = sum(m$edf), variances = I(sort(unname(variances))))
}

for (case in jsonlite::read_json(file.path(folder, "cases.json"))) {
  d <- read.csv(file.path(folder, paste0(case$name, ".csv")), stringsAsFactors = TRUE)
  fit <- if (case$r_family == "lmer") with_lmer else with_bam
  jsonlite::write_json(fit(case, d), file.path(folder, paste0(case$name, ".json")),
                       auto_unbox = TRUE, digits = NA)
}
